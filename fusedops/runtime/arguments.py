"""Argument checks, whose errors name the argument, what came and what is needed; and autocast."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast has chosen for an activation, if it is on."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype in FLOAT_DTYPES[:3]:
        return torch.get_autocast_dtype(device)
    return x.dtype


def autocast(x: Tensor) -> Tensor:
    dtype = autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def activation(name: str, x: Any, axes: str = "B, C, H, W") -> Tensor:
    """Check an op's leading input, and cast it under autocast. Only its batch axis may be empty."""
    _check_tensor(name, x)
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(x.shape)}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {x.dtype}")
    if not torch.jit.is_tracing() and any(size == 0 for size in x.shape[1:]):
        raise ValueError(f"{name} must have shape ({axes}) with only B allowed to be 0, got {tuple(x.shape)}")
    return autocast(x)


def partner(name: str, x: Any, lead: Tensor, *shapes: Sequence[int]) -> Tensor:
    """Check a further activation against the leading one, and cast it under autocast."""
    _check_tensor(name, x)
    return _checked(name, autocast(x), lead, shapes, (lead.dtype,))


def parameter(name: str, x: Any, lead: Tensor, *shapes: Sequence[int]) -> Tensor:
    """Check a weight or gate. It may stay float32 beside 16-bit activations, which saves a cast."""
    _check_tensor(name, x)
    dtypes = _parameter_dtypes(lead)
    return _checked(name, x if x.dtype in dtypes else autocast(x), lead, shapes, dtypes)


def buffer(name: str, x: Any, lead: Tensor, *shapes: Sequence[int]) -> Tensor:
    """Check a tensor that an op may update in place, and so can't cast."""
    _check_tensor(name, x)
    if x.requires_grad:
        raise ValueError(f"{name} must not require a gradient")
    return _checked(name, x, lead, shapes, _parameter_dtypes(lead))


def choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(repr(option) for option in choices)}, got {value!r}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def positive_int(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not abs(value) < float("inf"):  # type: ignore[arg-type, operator]
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)  # type: ignore[arg-type]


def items(name: str, value: Any, count: int, what: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a tuple {what}, got {type(value).__name__}")
    if len(value) != count:
        raise ValueError(f"{name} must be a tuple {what}, got {len(value)} items")
    return value


def _parameter_dtypes(lead: Tensor) -> tuple[torch.dtype, ...]:
    return (lead.dtype, torch.float32) if lead.element_size() == 2 else (lead.dtype,)


def _check_tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")


def _checked(
    name: str, x: Tensor, lead: Tensor, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> Tensor:
    if shapes and not torch.jit.is_tracing() and not any(_has_shape(x, shape) for shape in shapes):
        needed = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {needed}, got {tuple(x.shape)}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {x.dtype}")
    if x.device != lead.device:
        raise ValueError(f"{name} must be on device {lead.device}, like the op's first input, got {x.device}")
    return x


def _has_shape(x: Tensor, shape: Sequence[int]) -> bool:
    return x.dim() == len(shape) and tuple(x.shape) == tuple(shape)
