import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import fusedops
from fusedops.runtime import verdicts
from tests.harness import ON_GPU, as_tuple, each_backend, each_layout, evaluate, launched, needs_kernels, random
from tests.nn.blocks import ONE_OF_EACH, assert_all_close, build, step
from tests.ops.calls import OPS, each_op, inputs_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_backend
@each_op
def test_ops_compile_whole_once_for_all_sizes(backend, name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(OPS[name], backend=counter, fullgraph=True, dynamic=True)
    compilations = []
    for height, width in ((5, 6), (7, 10)):
        tensors = inputs_of(name, height=height, width=width)
        grads = [torch.randn_like(out) for out in as_tuple(OPS[name](*tensors))]
        with fusedops.use_backend(backend), launched() as names:
            found = evaluate(compiled, tensors, grads)
        assert bool(names) == (backend == "triton")
        compilations.append(counter.frame_count)
        torch.testing.assert_close(found, evaluate(OPS[name], tensors, grads), atol=1e-4, rtol=1e-4)
    # PyTorch's own CPU convolutions pick their algorithm, and so guard, by size.
    assert compilations[0] == compilations[1] or backend == "torch"


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "torch") for name in (*ONE_OF_EACH, "CSSA")]
    + [pytest.param(name, "triton", marks=needs_kernels) for name in (*ONE_OF_EACH, "CMFFM context", "GAFF")],
)
def test_blocks_compile_whole_with_dynamic_shapes(backend, name):
    block, maps = build(name, layout=torch.channels_last if backend == "triton" else torch.contiguous_format)
    with fusedops.use_backend(backend):
        found = step(block, maps, torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True))
    assert_all_close(found, step(block, maps), 1e-4)


@needs_kernels
def test_inductor_keeps_the_kernels_and_their_strides():
    def network(x, weight):
        x = fusedops.hybrid_pool_diff_conv(x * 2, x, weight.mean().sigmoid(), weight)
        return fusedops.dynamic_dilated_conv(x, dilations=(1,), scale=0.1) + 1

    tensors = [random(1, 4, 4, 6, layout=torch.channels_last), random(4, 1, 3, 3)]
    grads = [random(1, 4, 4, 6)]
    with fusedops.use_backend("triton"), launched() as names:
        found = evaluate(torch.compile(network, fullgraph=True), tensors, grads)
    assert {"hybrid_pool_backward", "dynamic_conv_march_taps"} <= set(names)
    torch.testing.assert_close(found, evaluate(network, tensors, grads), atol=1e-4, rtol=1e-4)


@needs_kernels
def test_graphs_cached_by_another_release_are_not_reused(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tensors, hits = [random(1, 2, 3, 4), random(1, 2, 3, 3)], []
    for release in ("old", "old", "new"):
        monkeypatch.setattr(verdicts, "source_digest", lambda release=release: release)
        torch.compiler.reset()
        counters.clear()
        with fusedops.use_backend("triton"), torch.compiler.config.patch(cache_key_tag="the user's"):
            evaluate(torch.compile(fusedops.dynamic_dilated_conv, fullgraph=True), tensors, tensors[:1])
            assert torch.compiler.config.cache_key_tag.startswith("the user's")
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@needs_kernels
def test_a_compiled_function_follows_the_backend():
    compiled, tensors = torch.compile(OPS["exchange"], backend="aot_eager", fullgraph=True), inputs_of("exchange")
    for backend, kernels in (("torch", False), ("triton", True), ("auto", ON_GPU)):
        with fusedops.use_backend(backend), launched() as names:
            compiled(*tensors)
        assert bool(names) == kernels


def registered_calls(layout):
    def leaf(*shape):
        return random(*shape, layout=layout if len(shape) == 4 else torch.contiguous_format).requires_grad_()

    x, y, taps, qkv = leaf(1, 2, 2, 3), leaf(1, 2, 2, 3), leaf(2, 1, 3, 3), [leaf(1, 3, 2, 4) for _ in range(7)]
    return {
        "hybrid_pool": (x, leaf(2), y, taps, leaf(2), False),
        "dynamic_conv": (x, leaf(1, 2, 3, 3), False, [1], 0.5),
        "exchange": (x, y, leaf(1, 2, 2), leaf(1, 2, 2, 3), False),
        "attention": (*qkv, None, leaf(4), None, 0.5),
        "depthwise": (x, None, taps, leaf(2), False, "gelu"),
        "self_gate": (x, y),
        "batch_statistics": (x.detach(), random(2), random(2).abs(), 0.1),
        "norm_act": (x, leaf(2), leaf(2), y, random(2), random(2).abs(), True, 1e-5, "silu"),
        "residual_norm": (leaf(2, 3, 4), leaf(2, 3, 4), leaf(4), leaf(4), 1e-5),
        "pixel_head": (x, leaf(2), leaf(2, 2)),
    }


@needs_kernels
@each_layout
@pytest.mark.parametrize("name", registered_calls(torch.contiguous_format))
def test_opcheck(name, layout):
    report = torch.library.opcheck(getattr(torch.ops.fusedops, name).default, registered_calls(layout)[name])
    assert set(report.values()) == {"SUCCESS"}
