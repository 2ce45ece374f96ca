"""Runs an op through its kernels, on the GPU or else in the interpreter, and holds it to an exact form."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import fusedops
from fusedops.cases import as_tuple
from fusedops.runtime import hardware, launch
from tests import interpreter

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU
LAYOUTS = [torch.contiguous_format, torch.channels_last]

if hardware.why_kernels_cannot_run(torch.device("cpu")) is None:
    interpreter.hasten()

needs_kernels = pytest.mark.skipif(
    hardware.why_kernels_cannot_run(DEVICE) is not None, reason=str(hardware.why_kernels_cannot_run(DEVICE))
)
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
BACKENDS = ["torch", pytest.param("triton", marks=needs_kernels)]

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["contiguous", "channels_last"])


def random(*shape, dtype=torch.float32, layout=torch.contiguous_format):
    return torch.randn(shape).to(DEVICE, dtype).contiguous(memory_format=layout)


@contextlib.contextmanager
def launched(check_addresses=False):
    """Yields the names of the kernels that run. Fresh buffers hold NaN meanwhile, so an unwritten element shows."""
    names = []

    def run(kernel, programs, args, options):
        tensors = []
        launch.map_tensors(tensors.append, args)
        names.append(kernel.__name__)
        launch.interceptor = None
        try:
            with confined_to(tensors) if check_addresses and not ON_GPU else contextlib.nullcontext():
                launch.launch(kernel, programs, tensors[0].device, *args, **options)
        finally:
            launch.interceptor = run

    launch.interceptor = run
    torch.use_deterministic_algorithms(True, warn_only=ON_GPU)
    try:
        yield names
    finally:
        launch.interceptor = None
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def confined_to(tensors):
    """Fail if the interpreter makes an unmasked access to anything but an element of these tensors."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def addresses(x):
        offsets = functools.reduce(
            np.add.outer, [np.arange(n) * step for n, step in zip(x.shape, x.stride())], np.array(0)
        )
        return x.data_ptr() + offsets.ravel() * x.element_size()

    allowed = np.unique(np.concatenate([addresses(x) for x in tensors]))

    def guarded(access, mask_position):
        def checked(pointers, *args, **kwargs):
            used = pointers.data[args[mask_position].data.astype(bool)].astype(np.int64)
            assert (allowed[np.searchsorted(allowed, used).clip(max=len(allowed) - 1)] == used).all(), "left its tensor"
            return access(pointers, *args, **kwargs)

        return checked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", guarded(builder.create_masked_load, 0))
        patch.setattr(builder, "create_masked_store", guarded(builder.create_masked_store, 1))
        yield


def evaluate(function, inputs, grads):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = as_tuple(function(*leaves))
    return [*outputs, *torch.autograd.grad(outputs, leaves, [grad.to(out) for grad, out in zip(grads, outputs)])]


def assert_as_accurate(found, plain, exact, dtype):
    """At most twice plain PyTorch's error in that dtype, give or take a rounding of the largest value.

    A float32 result is a long sum in another order than PyTorch's, and gets a few more roundings.
    """
    roundings = 16 if dtype == torch.float32 else 1
    for index, (ours, theirs, truth) in enumerate(zip(found, plain, exact, strict=True)):
        assert ours.shape == truth.shape
        error, baseline = ((x.detach().to(truth) - truth).abs().max() for x in (ours, theirs))
        allowed = 2 * baseline.nan_to_num(0, 0) + roundings * torch.finfo(dtype).eps * truth.abs().max()
        assert error <= allowed, f"result {index}: error {error:.3g}, PyTorch's {baseline:.3g}"


def check(op, reference, inputs, backend="triton", kernels=(), make_grad=torch.randn_like, check_addresses=False):
    """Compare every output and gradient with `reference` in float64, and prove that `kernels` ran."""
    dtype = inputs[0].dtype
    with torch.no_grad():
        grads = [make_grad(out.to(dtype)) for out in as_tuple(reference(*(x.double() for x in inputs)))]
    exact = evaluate(reference, [x.double() for x in inputs], grads)
    plain = evaluate(reference, [x.to(dtype) for x in inputs], grads)
    with fusedops.use_backend(backend), launched(check_addresses) as names:
        found = evaluate(op, inputs, grads)
    if backend == "triton":
        assert names and set(kernels) <= set(names), names
    else:
        assert not names
    assert [x.dtype for x in found] == [dtype] * len(grads) + [x.dtype for x in inputs]
    assert_as_accurate(found, plain, exact, dtype)
    return found


def strided_like(x):
    """Random values in a slice that is misaligned and has gaps along every axis."""
    padded = torch.randn([2 * size + 1 for size in x.shape]).to(x)
    return padded[tuple(slice(1, None, 2) for _ in x.shape)]


def stride_zero_like(x):
    return torch.randn(()).to(x).expand(x.shape)
