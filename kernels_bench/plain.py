"""The ops and blocks as the papers' equations read in plain PyTorch: the baseline for every count and timing.

The blocks' forms take one of our modules and use its layers, so both sides compute the same function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fusedops import nn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def hybrid_pool_diff_conv(x: Tensor, base: Tensor, mix: Tensor, weight: Tensor) -> Tensor:
    # CUDA's padded pool gives a channels-last map a wrong gradient (pytorch#188344).
    average = F.avg_pool2d(F.pad(x, [1] * 4), 3, 1) if x.is_cuda and x.stride(1) == 1 else F.avg_pool2d(x, 3, 1, 1)
    pooled = mix * average + (1 - mix) * F.max_pool2d(x, 3, 1, 1)
    return F.conv2d(pooled, weight, padding=1, groups=x.shape[1] // weight.shape[1]) - base


def _dilated_sum(planes: Tensor, kernels: Tensor, dilations: Sequence[int]) -> Tensor:
    first, *others = (F.conv2d(planes, kernels, padding=2 * d, dilation=d, groups=len(kernels)) for d in dilations)
    return sum(others, first)


def dynamic_dilated_conv(x: Tensor, dilations: Sequence[int] = (1, 2, 4)) -> Tensor:
    """The whole batch as one grouped convolution, scaled by 1 / taps."""
    kernels = F.adaptive_avg_pool2d(x, 5) / (25 * len(dilations))
    return _dilated_sum(x.flatten(0, 1)[None], kernels.reshape(-1, 1, 5, 5), dilations).reshape(x.shape)


def dynamic_dilated_conv_loop(x: Tensor, dilations: Sequence[int] = (1, 2, 4)) -> Tensor:
    """One sample at a time, as the paper has it."""
    kernels = F.adaptive_avg_pool2d(x, 5) / (25 * len(dilations))
    return torch.cat([_dilated_sum(one, kernel[:, None], dilations) for one, kernel in zip(x.split(1), kernels)])


def gated_exchange(
    a: Tensor, b: Tensor, channel_gates: Tensor, spatial_gates: Tensor, mean: bool = False
) -> tuple[Tensor, Tensor]:
    def gated(side: int, x: Tensor) -> Tensor:
        by_channel, by_pixel = channel_gates[:, side, :, None, None], spatial_gates[:, side, None]
        return (by_channel + by_pixel) / 2 * x if mean else by_pixel * (by_channel * x)

    return a + gated(0, b), b + gated(1, a)


def batch_norm_act(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.batch_norm(x, None, None, weight, bias, training=True))


def written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention that stores its scores, on (B, heads, N, d)."""
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def cross_attention(a: Sequence[Tensor], b: Sequence[Tensor], attend: Attend = written_out) -> tuple[Tensor, Tensor]:
    (q_a, k_a, v_a), (q_b, k_b, v_b) = ([x.transpose(1, 2) for x in stream] for stream in (a, b))
    return attend(q_a, k_b, v_b).transpose(1, 2), attend(q_b, k_a, v_a).transpose(1, 2)


def efem(block: Any, x: Tensor) -> Tensor:
    edge = hybrid_pool_diff_conv(block.smooth(x), x, block.mix(), block.edge.weight)
    return block.gate(edge).sigmoid() * x + x


def msffm(block: Any, x: Tensor, convolve: Callable[..., Tensor] = dynamic_dilated_conv) -> Tensor:
    # A batched convolution answers in its own layout; the layers after it should still see the model's.
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    out = block.refine(block.pointwise(convolve(x, block.dilations).contiguous(memory_format=layout)))
    return x + out if block.shortcut else out


def _tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _map(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def _exchange_tokens(attention: Any, tokens: Sequence[Tensor], like: Tensor, attend: Attend) -> list[Tensor]:
    streams = []
    for project, x in zip(attention.project, tokens):
        parts = [F.linear(x, weight) for weight in project.weight.split(x.shape[2])]
        if attention.kv_stride > 1:
            pool = torch.nn.AvgPool2d(attention.kv_stride, ceil_mode=True, count_include_pad=False)
            parts[-2:] = [_tokens(pool(_map(part, like))) for part in parts[-2:]]
        streams.append([part.unflatten(2, (attention.heads, -1)) for part in [x, *parts][-3:]])
    if isinstance(attention, nn.attention.ContextAttention):
        attend = _context
    return [rearrange(out, "b n h d -> b n (h d)") for out in cross_attention(streams[0], streams[1], attend)]


def _context(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q @ (k.mT @ v * q.shape[-1] ** -0.5).softmax(-2)


def cmffm(block: Any, a: Tensor, b: Tensor, attend: Attend = written_out) -> Tensor:
    tokens = [_tokens(a), _tokens(b)]
    kept, shared = zip(*[narrow(x).relu().chunk(2, dim=2) for narrow, x in zip(block.narrow, tokens)])
    attended = _exchange_tokens(block.attention, shared, a, attend)
    updated = [
        norm(x + widen(torch.cat([y, t], dim=2)))
        for norm, widen, x, y, t in zip(block.stream_norm, block.widen, tokens, kept, attended)
    ]
    joint = _map(torch.cat(updated, dim=2), a)
    if block.printed_eq19:
        local = block.expand_norm(block.expand(block.depthwise(block.reduce(joint).relu()))).relu()
    else:
        local = block.expand_norm(block.expand(block.depthwise(block.reduce(joint)).relu()))
    return block.norm(block.shortcut(joint) + local)


def mage(block: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    joint = torch.cat([a, b], dim=1)
    summary = torch.cat([F.adaptive_avg_pool2d(joint, 1), F.adaptive_max_pool2d(joint, 1)], dim=1).flatten(1)
    channel_gates = block.channel_out(block.channel_hidden(summary).relu()).sigmoid().unflatten(1, (2, -1))
    spatial_gates = block.spatial_out(block.spatial_hidden(joint).relu()).sigmoid()
    return gated_exchange(a, b, channel_gates, spatial_gates, block.combine == "mean")


def bite(block: Any, a: Tensor, b: Tensor, attend: Attend = written_out) -> Tensor:
    tokens = [_tokens(a), _tokens(b)]
    attended = _exchange_tokens(block.attention, tokens, a, attend)
    if block.gate is not None:
        attended = [gate * update for gate, update in zip(block.gate.weight.chunk(2), attended)]
    joint = torch.cat([x + update for x, update in zip(tokens, attended)], dim=2)
    return block.merge(block.depthwise(_map(joint, a)))


def make_plain(model: torch.nn.Module, attend: Attend = written_out, loop: bool = False) -> torch.nn.Module:
    """Switch every block in `model` to its plain form, in place. `loop` takes the paper's per-sample convolution."""
    forms: dict[type, Callable[..., Any]] = {
        nn.Sequential: torch.nn.Sequential.forward,
        nn.EFEM: efem,
        nn.MSFFM: functools.partial(msffm, convolve=dynamic_dilated_conv_loop if loop else dynamic_dilated_conv),
        nn.CMFFM: functools.partial(cmffm, attend=attend),
        nn.MAGE: mage,
        nn.BiTE: functools.partial(bite, attend=attend),
    }
    for module in model.modules():
        if type(module) in forms:
            module.forward = functools.partial(forms[type(module)], module)
    return model
