import copy
import functools

import pytest
import torch

import fusedops
from fusedops import nn
from tests.harness import DEVICE, as_tuple, each_backend, evaluate, random
from tests.nn.blocks import ONE_OF_EACH, assert_all_close, build, each_fused_block, loss_of, step
from tests.ops.calls import OPS, each_op, inputs_of

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@each_backend
@each_half
@each_op
def test_ops_take_the_autocast_dtype_and_give_float32_gradients(backend, dtype, name):
    tensors = [x.to(dtype).float() for x in inputs_of(name)]
    grads = [torch.randn_like(out).to(dtype).float() for out in as_tuple(OPS[name](*tensors))]
    with fusedops.use_backend(backend):
        found = evaluate(torch.autocast(DEVICE.type, dtype)(OPS[name]), tensors, grads)
    assert [x.dtype for x in found] == [dtype] * len(grads) + [torch.float32] * len(tensors)
    assert_all_close(found, evaluate(OPS[name], tensors, grads), 4 * torch.finfo(dtype).eps)


@each_backend
@pytest.mark.parametrize("mode", ["float16 autocast", "bfloat16 autocast", "half model"])
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "CMFFM context", "CSSA", "GAFF"])
def test_blocks_train_in_half_precision(backend, mode, name):
    block, maps = build(name, layout=torch.channels_last)
    dtype = torch.bfloat16 if mode.startswith("b") else torch.float16
    expected = step(copy.deepcopy(block), maps)
    with fusedops.use_backend(backend):
        if mode == "half model":
            found = step(block.half(), [x.half() for x in maps])
        else:
            found = step(block, maps, torch.autocast(DEVICE.type, dtype)(block.forward))
    assert found[0].dtype == dtype and all(x.isfinite().all() for x in found)
    assert_all_close(found[:1], expected[:1], 8 * torch.finfo(dtype).eps)
    # Rounding flips a few ReLUs and maxima, which moves single gradients by more than any tolerance on values.
    ours, theirs = (torch.cat([x.flatten().float() for x in results[1:]]) for results in (found, expected))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.98


@each_backend
@each_op
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_non_finite_gradient_comes_through(backend, name, poison):
    tensors = [x.half() for x in inputs_of(name, batch=1)]
    grads = [torch.ones_like(out) for out in as_tuple(OPS[name](*tensors))]
    grads[0][0, 1, 1, 1] = poison
    with fusedops.use_backend(backend):
        found = evaluate(OPS[name], tensors, grads)
    assert not any(grad.isfinite().all() for grad in found[len(grads) :])


@each_backend
@each_fused_block
def test_the_grad_scaler_skips_an_overflowing_step(backend, name):
    block, maps = build(name, batch=1)
    before = copy.deepcopy(list(block.parameters()))
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**30)
    with fusedops.use_backend(backend), torch.autocast(DEVICE.type, torch.float16):
        loss = loss_of(block(*maps))
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(block.parameters(), lr=1))
    scaler.update()
    assert scaler.get_scale() == 2.0**29
    assert all(torch.equal(old, new) for old, new in zip(before, block.parameters()))


@pytest.mark.parametrize("autocast", [False, True])
def test_context_attention_holds_50000_tokens_in_float16(autocast):
    attention = nn.CMFFM(8, 1, 1, "context").attention.to(DEVICE)
    like = random(1, 8, 200, 250)
    tokens = [(5 + 5 * random(1, 50_000, 8)).half().requires_grad_() for _ in range(2)]
    expected = (
        attention([x.float() for x in tokens], like)
        if autocast
        else attention.half()([x.float() for x in tokens], like)
    )
    with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        found = attention(tokens, like)
    assert_all_close(found, expected, 2e-3)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss_of(found), tokens))


@pytest.mark.parametrize("name", ["context attention", "dynamic conv"])
def test_compiled_autocast_keeps_the_float32_steps_of_backward(name):
    if name == "context attention":
        attention, like = nn.CMFFM(8, 1, 1, "context").attention.to(DEVICE), random(1, 8, 200, 250)
        x, trained = (5 + 5 * random(1, 50_000, 8)).half().requires_grad_(), [attention.project[1].weight]
        function = lambda x: attention([x, x], like)[0]  # noqa: E731
    else:
        x, trained = (200 + random(1, 2, 40, 40)).half().requires_grad_(), []
        function = functools.partial(fusedops.dynamic_dilated_conv, scale=1 / 75)
    results = []
    for call in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        with fusedops.use_backend("torch"), torch.autocast(DEVICE.type, torch.float16):
            out = call(x)
        results.append(torch.autograd.grad(loss_of(out), [x, *trained]))
    assert all(grad.isfinite().all() for grad in results[1])
    assert_all_close(results[1], results[0], 2e-3)
