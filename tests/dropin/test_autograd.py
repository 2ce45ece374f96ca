from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops
from kernels_bench.audit.traffic import count
from tests.harness import DEVICE, as_tuple, each_backend, evaluate, launched, needs_kernels
from tests.nn.blocks import assert_all_close, build, each_block, each_fused_block, loss_of, step
from tests.ops.calls import OPS, each_op, inputs_of


@each_backend
@each_fused_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, name, reentrant):
    block, maps = build(name, batch=1)
    expected = step(block, maps)
    leaves = [x.requires_grad_() for x in maps]
    with fusedops.use_backend(backend):
        outputs = as_tuple(checkpoint(block, *leaves, use_reentrant=reentrant))
        loss_of(outputs).backward()
    assert_all_close([*outputs, *(x.grad for x in (*leaves, *block.parameters()))], expected, 1e-4)


@needs_kernels
@each_op
def test_any_one_input_can_train_alone(name):
    tensors = inputs_of(name, batch=1)
    grads = [torch.randn_like(out) for out in as_tuple(OPS[name](*tensors))]
    expected = evaluate(OPS[name], tensors, grads)[len(grads) :]
    for index, wanted in enumerate(expected):
        leaves = [x.detach().requires_grad_(place == index) for place, x in enumerate(tensors)]
        with fusedops.use_backend("triton"), launched(check_addresses=True):
            (found,) = torch.autograd.grad(OPS[name](*leaves), leaves[index], grads)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@needs_kernels
@pytest.mark.parametrize(
    ("name", "trained", "skipped"),
    [
        ("hybrid_pool", 0, ["sum_partials"]),
        ("dynamic_conv", 0, ["dynamic_conv_march_taps", "sum_partials"]),
        ("dynamic_conv", 1, ["dynamic_conv_march"]),
        ("exchange", 0, ["sum_partials"]),
        ("frozen_norm", 0, ["batch_norm_sums", "sum_partials"]),
        ("batch_norm", 1, ["batch_norm_backward"]),
        ("attention", 3, ["attention_backward_keys"]),
    ],
)
def test_frozen_inputs_gradients_are_not_computed(name, trained, skipped):
    def kernels(needs_gradient):
        leaves = [x.to("meta").requires_grad_(needs_gradient(place)) for place, x in enumerate(inputs_of(name))]
        traffic = count(lambda *_: OPS[name](*leaves), [x for x in leaves if x.requires_grad])
        return Counter(call.name for call in traffic.kernels)

    assert kernels(lambda place: True) - kernels(lambda place: place == trained) == Counter(skipped)


@needs_kernels
@each_fused_block
@pytest.mark.parametrize("frozen", ["maps", "parameters"])
def test_blocks_with_frozen_maps_or_parameters(name, frozen):
    block, maps = build(name, batch=1)
    block.requires_grad_(frozen == "maps")
    leaves = list(block.parameters()) if frozen == "maps" else [maps[-1].requires_grad_()]
    with fusedops.use_backend("triton"):
        outputs = as_tuple(block(*maps))
    found = torch.autograd.grad(loss_of(outputs), leaves)
    assert_all_close([outputs[0], *found], [outputs[0], *torch.autograd.grad(loss_of(block(*maps)), leaves)], 1e-4)


@each_backend
@each_fused_block
def test_inference_mode(backend, name):
    block, maps = build(name, batch=1)
    expected = as_tuple(block.eval()(*maps))
    with fusedops.use_backend(backend), torch.inference_mode():
        assert_all_close(as_tuple(block(*(x.clone() for x in maps))), expected, 1e-5)


@needs_kernels
@each_op
def test_double_backward_raises(name):
    leaves = [x.requires_grad_() for x in inputs_of(name, batch=1)]
    with fusedops.use_backend("triton"):
        loss = as_tuple(OPS[name](*leaves))[0].sum()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(loss, leaves[0], create_graph=True)


@needs_kernels
@each_op
def test_forward_mode_raises(name):
    tensors = tuple(inputs_of(name, batch=1))
    with fusedops.use_backend("triton"), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(OPS[name], tensors, tensors)


@each_backend
@each_op
def test_runs_repeat_bitwise_and_leave_their_inputs_alone(backend, name):
    tensors = inputs_of(name)
    grads = [torch.randn_like(out) for out in as_tuple(OPS[name](*tensors))]
    before = [x.clone() for x in (*tensors, *grads)]
    with fusedops.use_backend(backend), launched():
        torch.use_deterministic_algorithms(True)
        first, second = (evaluate(OPS[name], tensors, grads) for _ in range(2))
    assert all(torch.equal(x, y) for x, y in zip([*first, *before], [*second, *tensors, *grads]))


@each_backend
@each_block
def test_a_host_may_change_a_result_in_place(backend, name):
    block, maps = build(name, batch=1, layout=torch.channels_last)
    with fusedops.use_backend(backend):
        found = step(block, maps, lambda *x: [out.mul_(2).relu_() for out in as_tuple(block(*x))])
    assert_all_close(found, step(block, maps, lambda *x: [(2 * out).relu() for out in as_tuple(block(*x))]), 1e-4)


@pytest.mark.parametrize(
    "change", [lambda relu: setattr(relu, "inplace", True), lambda relu: relu.register_forward_hook(print)]
)
def test_a_result_may_change_in_place_after_a_host_changed_the_last_layer(change):
    block, maps = build("MSFFM")
    expected = step(block, maps, lambda x: 2 * block(x))
    change(block.refine[-1])
    assert_all_close(step(block, maps, lambda x: block(x).mul_(2)), expected, 1e-4)


def attend_plainly(a, b, *_):
    return fusedops.bidirectional_cross_attention(a.unbind(2), b.unbind(2))


@each_backend
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("name", "op"), [*OPS.items(), ("attention", attend_plainly)])
def test_a_host_may_change_an_ops_result_in_place(backend, layout, name, op):
    inputs = [x.to(DEVICE).requires_grad_() for x in inputs_of(name, batch=1, layout=layout)]

    def gradients(scale):
        loss = loss_of([scale(out, 2) for out in as_tuple(op(*inputs))])
        return torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)

    with fusedops.use_backend(backend):
        torch.testing.assert_close(gradients(torch.Tensor.mul_), gradients(torch.mul))
