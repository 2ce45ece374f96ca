"""What a detector costs: parameters, arithmetic, time and memory."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from fusedet.boxes import Size
from fusedet.nets.backbones.encoder import Encoder
from fusedet.nets.detector import Detector
from fusedet.nets.folding import folded
from fusedet.prediction.inference import detecting
from fusedops import use_backend
from fusedops.runtime.memory import peak_bytes

_CONF = 0.25  # as in prediction; NMS takes longer at evaluation's
_WARM_UP_CALLS, _FEWEST_CALLS = 2, 5
_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def _attention_flops(q: Sequence[int], k: Sequence[int], v: Sequence[int], *_: Any, **__: Any) -> int:
    return sdpa_flop_count(q, k, v)


def _noise(model: Detector, frame: Size, batch: int) -> torch.Tensor:
    channels = model.config.channels[-1] + 1
    return torch.rand(batch, channels, *frame, generator=torch.Generator().manual_seed(0)).to(model.mean)


def _fusions(model: Detector) -> list[nn.Module]:
    encoder = next(module for module in model.modules() if isinstance(module, Encoder))
    return [*encoder.fusions.values(), *encoder.thermal_event_fusions.values()]


def count_parameters(model: Detector) -> dict[str, int]:
    parts: dict[str, list[nn.Module]] = {"all": [model], "fusion": _fusions(model)}
    return {name: sum(p.numel() for module in own for p in module.parameters()) for name, own in parts.items()}


def count_flops(model: Detector, frame: Size) -> dict[str, int]:
    """Two for each multiply-add of the convolutions, matrix products and attention in one frame.

    The ops' PyTorch forms are counted, on the CPU, so the count is the same whatever runs the model. "fusion" and
    "attention" are parts of "all", and overlap.
    """
    model, marks = copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False), []
    # PyTorch's counter knows a GPU's attention only.
    counter = FlopCounterMode(display=False, custom_mapping={_CPU_ATTENTION: _attention_flops})
    with ExitStack() as stack:
        for fusion in _fusions(model):
            for register in (fusion.register_forward_pre_hook, fusion.register_forward_hook):
                register(lambda *_: marks.append(counter.get_total_flops()))
        for context in (use_backend("torch"), detecting(model, score_threshold=_CONF), counter):
            stack.enter_context(context)
        model(_noise(model, frame, 1))
    attention = counter.get_flop_counts()["Global"].get(_CPU_ATTENTION, 0)
    return {"all": counter.get_total_flops(), "fusion": sum(marks[1::2]) - sum(marks[::2]), "attention": attention}


def _milliseconds(call: Callable[[], Any], device: torch.device, seconds: float) -> dict[str, float]:
    """Each call is waited for, so this is a frame's delay. The first calls compile and warm up."""
    times: list[float] = []
    while len(times) < _WARM_UP_CALLS + _FEWEST_CALLS or sum(times[_WARM_UP_CALLS:]) < seconds:
        started = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    low, median, high = statistics.quantiles(times[_WARM_UP_CALLS:], method="inclusive")
    return {"median": median * 1e3, "interquartile_range": (high - low) * 1e3}


def measure(model: Detector, frame: Size, batch: int, dtype: torch.dtype, seconds: float) -> dict[str, Any]:
    """The time and memory of one call on a batch of noise that is already on the model's device."""
    mixed = dtype != torch.float32 and not model.one_stage  # torchvision's proposals need float32
    model = folded(model).to(torch.float32 if mixed else dtype)
    images, device = _noise(model, frame, batch), model.mean.device
    with (
        detecting(model, score_threshold=_CONF),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, dtype) if mixed else nullcontext(),
    ):
        pixels, _ = model.prepare([model.pick_channels(image) for image in images])
        calls = {"network": lambda: model.decode(pixels), "whole_call": lambda: model(images)}
        latency = {name: _milliseconds(call, device, seconds) for name, call in calls.items()}
        peak = peak_bytes(calls["whole_call"], device) if device.type in ("cpu", "cuda") else None
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return {"latency_ms": latency, "memory_bytes": {"weights": weights, "peak_of_a_call": peak}}
