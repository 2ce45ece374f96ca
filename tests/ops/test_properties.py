"""Random shapes, strides, dtypes and options, with every load and store checked against its tensor's extent."""

from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedops
from tests.harness import DTYPES, check, needs_kernels, random, stride_zero_like, strided_like
from tests.ops import exact

pytestmark = needs_kernels
examples = settings(max_examples=12, derandomize=True, deadline=None, database=None)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


STORAGES = st.sampled_from(
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, x.shape[1] :],
        lambda x: x[:, :1].expand(x.shape),
        strided_like,
        misaligned,
    ]
)
GRADS = st.sampled_from([torch.randn_like, strided_like, stride_zero_like])
SHAPES = st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 16]), st.integers(1, 9), st.integers(1, 17))
DTYPE = st.sampled_from(DTYPES)


def holds(name, tensors, make_grad, **options):
    ours, reference = (partial(getattr(module, name), **options) for module in (fusedops, exact))
    check(ours, reference, tensors, make_grad=make_grad, check_addresses=True)


@examples
@given(SHAPES, DTYPE, STORAGES, STORAGES, GRADS, st.booleans())
def test_hybrid_pool(shape, dtype, store_x, store_base, make_grad, dense):
    torch.manual_seed(0)
    channels, make = shape[1], partial(random, dtype=dtype)
    tensors = [
        store_x(make(*shape)),
        store_base(make(*shape)),
        make(channels),
        make(channels, channels if dense else 1, 3, 3),
    ]
    holds("hybrid_pool_diff_conv", tensors, make_grad)


@examples
@given(
    SHAPES, DTYPE, STORAGES, GRADS, st.sampled_from([None, 3, 5]), st.lists(st.integers(1, 3), min_size=1, max_size=2)
)
def test_dynamic_conv(shape, dtype, store, make_grad, size, dilations):
    torch.manual_seed(0)
    kernel = [] if size is None else [random(*shape[:2], size, size, dtype=dtype)]
    holds("dynamic_dilated_conv", [store(random(*shape, dtype=dtype)), *kernel], make_grad, dilations=dilations)


@examples
@given(SHAPES, DTYPE, st.tuples(STORAGES, STORAGES, STORAGES), GRADS, st.sampled_from(["product", "mean"]))
def test_exchange(shape, dtype, stores, make_grad, combine):
    torch.manual_seed(0)
    sizes = (shape, shape, (shape[0], 2, *shape[2:]))
    a, b, spatial_gates = (store(random(*size, dtype=dtype)) for store, size in zip(stores, sizes))
    holds(
        "gated_exchange", [a, b, random(shape[0], 2, shape[1], dtype=dtype), spatial_gates], make_grad, combine=combine
    )


@examples
@given(st.tuples(st.integers(2, 80), st.integers(2, 80)), st.integers(1, 2), st.integers(2, 40), DTYPE, STORAGES, GRADS)
def test_attention(tokens, heads, width, dtype, store, make_grad):
    torch.manual_seed(0)
    tensors = [store(random(1, heads, count, width, dtype=dtype)).transpose(1, 2) for count in tokens for _ in range(3)]
    ours, reference = (
        lambda *x, m=module: m.bidirectional_cross_attention(x[:3], x[3:]) for module in (fusedops, exact)
    )
    check(ours, reference, tensors, make_grad=make_grad, check_addresses=True)


@examples
@given(SHAPES, DTYPE, STORAGES, STORAGES, GRADS, st.booleans(), st.sampled_from(["silu", "relu"]))
def test_batch_norm(shape, dtype, store_x, store_residual, make_grad, training, activation):
    """With no activation, a constant gradient would cancel to zero and leave only rounding to compare."""
    torch.manual_seed(0)
    shape, make = (shape[0] + 2, *shape[1:]), partial(random, dtype=dtype)
    running = strided_like(make(shape[1])), strided_like(make(shape[1])).abs_().add_(0.5)
    ours, reference = (
        lambda x, weight, bias, residual, m=module: m.batch_norm_act(
            x, *running, weight, bias, training, activation=activation, residual=residual
        )
        for module in (fusedops, exact)
    )
    tensors = [store_x(make(*shape)), strided_like(make(shape[1])), make(shape[1]), store_residual(make(*shape))]
    check(ours, reference, tensors, make_grad=make_grad, check_addresses=True)
