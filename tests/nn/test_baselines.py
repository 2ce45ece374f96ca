"""CFT and ICAFusion against their equations, written with PyTorch's own layers."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import nn
from tests.harness import each_backend, launched
from tests.nn.blocks import assert_all_close, build, step


def tokens_of(x):
    return x.flatten(2).mT


def stretched(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def attend(q, k, v, heads):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


def cft(block, *maps):
    grids = [F.adaptive_avg_pool2d(x, block.grid) + place.weight for x, place in zip(maps, block.positions)]
    tokens = torch.cat([tokens_of(x) for x in grids], dim=1)
    for layer in block.layers:
        tokens = tokens + layer.out(attend(*layer.project(layer.norm(tokens)).chunk(3, dim=2), block.heads))
        tokens = tokens + layer.feed_forward(tokens)
    updates = block.norm(tokens).chunk(2, dim=1)
    return tuple(x + stretched(update.mT.reshape(grids[0].shape), x) for x, update in zip(maps, updates))


def icafusion(block, *maps):
    tokens = []
    for stream, x in zip(block.streams, maps):
        means, maxima = (pool(x, block.stride, ceil_mode=True) for pool in (F.avg_pool2d, F.max_pool2d))
        tokens.append(tokens_of(maxima.lerp(means, stream.mix()) + stretched(stream.positions.weight, means)))
    for _ in range(block.iterations):
        qkv = [layer(s.norm(x)).chunk(3, dim=2) for layer, s, x in zip(block.attention.project, block.streams, tokens)]
        for own, stream in enumerate(block.streams):
            alpha, beta, gamma, delta = stream.factors.weight
            x = alpha * stream.out(attend(qkv[1 - own][0], *qkv[own][1:], block.attention.heads)) + beta * tokens[own]
            tokens[own] = gamma * x + delta * stream.feed_forward(x)
    joint = torch.cat([x + stretched(update.mT.reshape(means.shape), x) for x, update in zip(maps, tokens)], dim=1)
    return torch.nn.Sequential(*block.merge)(joint)


@each_backend
@pytest.mark.parametrize(("name", "equations"), [("CFT", cft), ("ICAFusion", icafusion)])
def test_a_baseline_computes_its_equations(backend, name, equations):
    layout = torch.channels_last if backend == "triton" else torch.contiguous_format
    block, maps = build(name, (5, 7), layout=layout)
    for parameter in block.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    exact = copy.deepcopy(block).double()
    expected = step(exact, [x.double() for x in maps], partial(equations, exact))
    with fusedops.use_backend(backend), launched(check_addresses=False) as names:
        found = step(block, maps)
    assert_all_close(found, expected, 2e-5)
    assert found[0].is_contiguous(memory_format=layout)
    assert ("attention_backward_keys" in names) == (backend == "triton")


class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(nn.CFT(8, 2, 1), nn.ICAFusion(8, 2))

    def forward(self, a, b):
        return self.blocks((a, b))


def test_the_baselines_train_under_autocast():
    model, maps = Both(), torch.randn(2, 2, 8, 7, 9)
    with torch.autocast("cpu", torch.bfloat16):
        found = step(model, maps.bfloat16())
    assert found[0].dtype == torch.bfloat16 and found[-1].dtype == torch.float32
    assert_all_close(found[:1], step(model, maps)[:1], 0.05)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_baselines_trace_compile_and_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, maps, other = Both().eval(), tuple(torch.randn(2, 1, 8, 7, 9)), torch.randn(2, 3, 8, 11, 6)
    torch.testing.assert_close(torch.jit.trace(model, maps, check_trace=False)(*other), model(*other))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(*maps), model(*maps))
    path, free = str(tmp_path / "model.onnx"), {name: {0: "batch"} for name in "ab"}
    torch.onnx.export(model, maps, path, input_names=["a", "b"], dynamic_axes=free, dynamo=False, opset_version=12)
    a, b = torch.randn(2, 3, 8, 7, 9)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"a": a.numpy(), "b": b.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(a, b), atol=1e-4, rtol=1e-4)
