"""The one place where kernels are launched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import hardware

# While set, launches go here instead: (kernel, programs, args, options). The audit compiles and counts them.
interceptor: Callable[[Any, int, tuple[Any, ...], dict[str, Any]], None] | None = None


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `programs` instances of `kernel`, all on grid axis 0: the other axes stop at 65,535."""
    if programs == 0:
        return
    if interceptor is not None:
        interceptor(kernel, programs, args, options)
    elif hardware.is_interpreting():
        interpret(kernel, programs, args, options)
    else:
        # Triton launches on the current device, not the tensors'.
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **options)


def register_limit(device: torch.device, warps: int, most: int | None = 128) -> dict[str, int]:
    """Without a stated limit, ptxas may spill a few registers to fit one more program on a multiprocessor."""
    if most is None or not hardware.architecture(device).startswith("sm_"):
        return {}
    return {"maxnreg": min(most, 255, 2**16 // (32 * warps))}


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor in a launch's nested arguments."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def interpret(kernel: Any, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """The interpreter's bfloat16 arithmetic is silently wrong, so it is given float32 twins of such tensors."""
    import numpy

    twins: dict[int, tuple[Tensor, Tensor]] = {}

    def widened(x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in twins:
            whole = x.new_empty(0).set_(storage)
            twins[storage.data_ptr()] = (whole, whole.float())
        return twins[storage.data_ptr()][1].as_strided(x.shape, x.stride(), x.storage_offset())

    # Masked-off lanes compute with infinities, as they do on a GPU.
    with numpy.errstate(all="ignore"):
        kernel[(programs,)](*map_tensors(widened, args), **options)
    for whole, twin in twins.values():
        # Inputs keep their exact bits: a round trip would rewrite NaNs.
        torch.where(twin.view(torch.int32) == whole.float().view(torch.int32), whole, twin.bfloat16(), out=whole)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
