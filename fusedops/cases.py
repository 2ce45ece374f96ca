"""The one table of ops: how to call each, and on what. The checks, audit, benchmarks, tuner and tests all read it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.attention import bidirectional_cross_attention
from fusedops.batch_norm import batch_norm_act
from fusedops.depthwise import depthwise_conv3x3, rectify_and_convolve
from fusedops.dynamic_conv import dynamic_dilated_conv
from fusedops.exchange import gated_exchange
from fusedops.gate_inputs import gate_inputs
from fusedops.hybrid_pool import hybrid_pool_diff_conv, pool_and_convolve
from fusedops.layer_norm import add_layer_norm
from fusedops.layer_norm.stream import add_then_norm
from fusedops.nn.sequential import gated
from fusedops.runtime.layout import to_tokens
from fusedops.sigmoid_gate import sigmoid_gate, three_uses

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
ATTENTION = "bidirectional_cross_attention"

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Setting:
    shape: tuple[int, ...]
    """(B, C, H, W), or (B, tokens, heads, head width) for attention."""
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"
    device: str = "meta"
    mixed: bool = False
    """Weights stay float32, as under autocast."""
    generator: torch.Generator | None = field(default=None, compare=False)

    def leaf(self, *shape: int, low: float = -1.0, high: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return values.uniform_(low, high, generator=self.generator).requires_grad_()

    def weight(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        return self.leaf(*shape, low=low, high=high, dtype=torch.float32 if self.mixed else None)

    def map(self) -> Tensor:
        return self.leaf(*self.shape).detach().contiguous(memory_format=LAYOUTS[self.layout]).requires_grad_()

    @property
    def map_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Op:
    inputs: Callable[[Setting], Inputs]
    call: Callable[..., Any]
    floor: int | None = None
    """The least passes that forward and backward can make: each reads its inputs and writes its results once."""
    checked: bool = True
    """Part of the check on first use, which should compile little that the blocks won't need."""


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> Inputs:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _holding(layer: Any, weight: Tensor, bias: Tensor) -> Any:
    """For the ops that take layers."""
    layer._parameters.update(weight=weight, bias=bias)
    return layer


def _maps(count: int) -> Callable[[Setting], Inputs]:
    return lambda setting: tuple(setting.map() for _ in range(count))


def _pool_inputs(s: Setting, dense: bool = False, biased: bool = False) -> Inputs:
    channels, fan_in = s.shape[1], s.shape[1] if dense else 1
    weight = s.weight(channels, fan_in, 3, 3, low=-(fan_in**-0.5), high=fan_in**-0.5)
    if biased:
        return s.map(), s.map(), s.weight(channels, low=0.3, high=0.7), weight, s.weight(channels)
    return s.map(), s.map(), s.weight(low=0.3, high=0.7), weight


def _exchange_inputs(s: Setting) -> Inputs:
    batch, channels, height, width = s.shape
    return s.map(), s.map(), s.leaf(batch, 2, channels, low=0), s.leaf(batch, 2, height, width, low=0)


def _qkv(s: Setting) -> Inputs:
    return tuple(s.leaf(*s.shape) for _ in range(6))


def _long_keys(s: Setting) -> Inputs:
    """The keys are long along an axis that the queries lack: the norms bound nothing, yet no softmax saturates."""
    inputs = _qkv(s)
    for q, k in (inputs[:2], inputs[3:5]):
        q.detach()[..., 0].zero_()
        k.detach()[..., 0].mul_(512)
    return inputs


def _pooled_keys(s: Setting) -> Inputs:
    batch, tokens, heads, width = s.shape
    pooled = -(-tokens // 16)
    return tuple(s.leaf(batch, count, heads, width) for count in (tokens, pooled, pooled) * 2)


def _attend(*x: Tensor) -> Inputs:
    """Each stream's q, k and v, and then perhaps two residuals and two gates."""
    return bidirectional_cross_attention(x[:3], x[3:6], residuals=x[6:8] or None, gates=x[8:] or None)


def _packed_inputs(s: Setting) -> Inputs:
    batch, tokens, heads, width = s.shape
    a, b = (s.leaf(batch, count, 3, heads, width) for count in (tokens, tokens + 4))
    return a, b, s.leaf(*s.shape), s.weight(heads, width)


def _attend_packed(a: Tensor, b: Tensor, residual: Tensor, gate: Tensor) -> Inputs:
    return bidirectional_cross_attention(a.unbind(2), b.unbind(2), residuals=(residual, None), gates=(gate, gate))


def _norm_inputs(s: Setting, adds: bool = False) -> Inputs:
    return s.map(), s.weight(s.shape[1], low=0.5), s.weight(s.shape[1]), *([s.map()] if adds else [])


def _normalise(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, training: bool = True) -> Tensor:
    running = torch.full_like(weight, 0.25), torch.full_like(weight, 1.5)
    return batch_norm_act(x, *running, weight, bias, training, residual=residual)


def _normalise_twice(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A training call, and then one that reads the running statistics that it left."""
    running = torch.zeros_like(weight), torch.ones_like(weight)
    trained = batch_norm_act(x, *running, weight, bias, True, 0.5)
    return batch_norm_act(trained, *running, weight, bias, activation=None)


def _norm_as_gate(x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    norm = nn.BatchNorm2d(len(weight), track_running_stats=False, device="meta")
    return gated([_holding(norm, weight, bias)], x, target)


def _depthwise_inputs(s: Setting) -> Inputs:
    return s.map(), s.weight(s.shape[1], 1, 3, 3), s.weight(s.shape[1])


def _gate_inputs_inputs(s: Setting) -> Inputs:
    channels = s.shape[1]
    weight = s.leaf(channels, 2 * channels, 1, 1, low=-1 / channels, high=1 / channels)
    # Six deviations from zero on either side, so that rounding flips no ReLU.
    bias = s.weight(channels)
    bias.detach().sign_().mul_(3 * channels**-0.5)
    return s.map(), s.map(), weight, bias, s.weight(2, channels, 1, 1), s.weight(2)


def _gate_inputs(a: Tensor, b: Tensor, *weights: Any) -> Inputs:
    layers = [_holding(nn.Conv2d(1, 1, 1, device="meta"), *weights[at : at + 2]) for at in (0, 2)]
    return gate_inputs(a, b, *layers)


def _layer_norm_inputs(s: Setting, layout: str = "channels_last") -> Inputs:
    """Tokens have no layout of their own, only the strides of the map that they came from."""
    batch, channels, height, width = s.shape
    tokens = to_tokens(replace(s, layout=layout).map()).detach().requires_grad_()
    return tokens, s.leaf(batch, height * width, channels), s.weight(channels), s.weight(channels)


def _step_along_stream(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor) -> Inputs:
    factors = torch.full((len(x),), 1.25, dtype=weight.dtype, device=x.device)
    return add_then_norm(_holding(nn.LayerNorm(len(weight), device="meta"), weight, bias), x, update, factors)


# A name is the one that the op gives to `runs_kernels`, and then, in brackets, what sets this call of it apart.
OPS = {
    "hybrid_pool_diff_conv": Op(_pool_inputs, hybrid_pool_diff_conv, 7),
    "hybrid_pool_diff_conv (dense)": Op(functools.partial(_pool_inputs, dense=True), hybrid_pool_diff_conv, 7),
    "hybrid_pool_diff_conv (rectified)": Op(
        _pool_inputs, functools.partial(pool_and_convolve, bias=None, rectify=True)
    ),
    "hybrid_pool_diff_conv (biased)": Op(
        functools.partial(_pool_inputs, biased=True), hybrid_pool_diff_conv, checked=False
    ),
    "dynamic_dilated_conv": Op(_maps(1), functools.partial(dynamic_dilated_conv, scale=1 / 75), 5),
    "dynamic_dilated_conv (given kernel)": Op(
        lambda s: (s.map(), s.leaf(*s.shape[:2], 3, 3)),
        functools.partial(dynamic_dilated_conv, dilations=(1, 2)),
        checked=False,
    ),
    "gated_exchange": Op(_exchange_inputs, gated_exchange, 10),
    ATTENTION: Op(_qkv, _attend, 24),
    f"{ATTENTION} (large norms)": Op(_long_keys, _attend),
    f"{ATTENTION} (pooled keys)": Op(_pooled_keys, _attend),
    f"{ATTENTION} (packed)": Op(_packed_inputs, _attend_packed),
    f"{ATTENTION} (gated)": Op(
        lambda s: (*_qkv(s), *_qkv(s)[:2], s.weight(*s.shape[2:]), s.weight(*s.shape[2:])), _attend, checked=False
    ),
    "batch_norm_act": Op(
        _norm_inputs, lambda x, weight, bias: batch_norm_act(x, None, None, weight, bias, True), 5, checked=False
    ),
    "batch_norm_act (residual)": Op(functools.partial(_norm_inputs, adds=True), _normalise),
    "batch_norm_act (then frozen)": Op(_norm_inputs, _normalise_twice),
    "batch_norm_act (gate)": Op(functools.partial(_norm_inputs, adds=True), _norm_as_gate),
    "depthwise_conv3x3": Op(_depthwise_inputs, functools.partial(depthwise_conv3x3, activation="gelu")),
    "depthwise_conv3x3 (rectified)": Op(
        _depthwise_inputs, functools.partial(rectify_and_convolve, rectify=True, activation=None)
    ),
    "sigmoid_gate": Op(_maps(2), sigmoid_gate),
    "sigmoid_gate (three uses)": Op(_maps(1), three_uses),
    "gate_inputs": Op(_gate_inputs_inputs, _gate_inputs),
    "add_layer_norm": Op(_layer_norm_inputs, add_layer_norm),
    "add_layer_norm (stream)": Op(_layer_norm_inputs, _step_along_stream),
    "add_layer_norm (strided)": Op(functools.partial(_layer_norm_inputs, layout="contiguous"), add_layer_norm),
}


def op_of(name: str) -> str:
    return name.partition(" (")[0]


OP_NAMES = tuple(dict.fromkeys(map(op_of, OPS)))
