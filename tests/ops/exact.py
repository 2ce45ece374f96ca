"""The ops' definitions, written apart from the library's own PyTorch forms."""

import torch
import torch.nn.functional as F


def hybrid_pool_diff_conv(x, base, mix, weight, bias=None):
    mix = mix.view(-1, 1, 1)
    pooled = mix * F.avg_pool2d(F.pad(x, [1] * 4), 3, 1) + (1 - mix) * F.max_pool2d(x, 3, 1, 1)
    return F.conv2d(pooled, weight, bias, padding=1, groups=x.shape[1] // weight.shape[1]) - base


def dynamic_dilated_conv(x, kernel=None, dilations=(1, 2, 4), scale=1.0):
    kernel = scale * (F.adaptive_avg_pool2d(x, 5) if kernel is None else kernel)
    half, channels = kernel.shape[-1] // 2, x.shape[1]
    return torch.stack(
        [
            sum(F.conv2d(sample, taps[:, None], padding=half * d, dilation=d, groups=channels) for d in dilations)
            for sample, taps in zip(x, kernel)
        ]
    )


def gated_exchange(a, b, channel_gates, spatial_gates, combine="product"):
    by_channel, by_pixel = channel_gates[..., None, None], spatial_gates[:, :, None]
    gates = by_channel * by_pixel if combine == "product" else (by_channel + by_pixel) / 2
    return a + gates[:, 0] * b, b + gates[:, 1] * a


def bidirectional_cross_attention(a, b, residuals=(None, None), gates=(None, None), scale=None):
    outputs = []
    for (q, _, _), (_, k, v), residual, gate in zip((a, b), (b, a), residuals, gates):
        scores = torch.einsum("bnhd,bmhd->bhnm", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
        out = torch.einsum("bhnm,bmhd->bnhd", scores.softmax(-1), v)
        out = out if gate is None else gate * out
        outputs.append(out if residual is None else residual + out)
    return tuple(outputs)


def batch_norm_act(x, mean, variance, weight=None, bias=None, training=False, activation="silu", residual=None):
    """PyTorch's own norm, whose error sets the bar. The running statistics are copied, and so left alone."""
    running = [None if buffer is None else buffer.to(x, copy=True) for buffer in (mean, variance)]
    z = F.batch_norm(x, *running, weight, bias, training)
    out = {"silu": F.silu, "relu": F.relu, None: torch.clone}[activation](z)
    return out if residual is None else out + residual
