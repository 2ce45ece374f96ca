"""CMEE-Det's fusion: EFEM and MSFFM on each stream, then CMFFM, beside their sum. Each part is optional."""

import torch
from torch import Tensor, nn

from fusedet.nets.config import ModelConfig
from fusedops import hybrid_pool_diff_conv
from fusedops.nn import CMFFM, EFEM, MSFFM

CMEE_OPTIONS = (
    *("efem", "msffm", "cmffm", "learn_mix", "printed_eq3", "printed_eq19"),
    *("dense_edge", "msffm_shortcut", "sum_path"),
)
FIRST_GAIN = 0.1  # of CMFFM's last norm beside the sum, so that the fusion starts close to it


class CMEEFusion(nn.Module):
    adds_sum = False

    def __init__(self, channels: int, heads: int | None, config: ModelConfig) -> None:
        super().__init__()
        self.printed_eq3 = config.printed_eq3
        self.efem = nn.ModuleList(EFEM(channels, config.dense_edge, config.learn_mix) for _ in range(2) if config.efem)
        self.msffm = nn.ModuleList(MSFFM(channels, shortcut=config.msffm_shortcut) for _ in range(2) if config.msffm)
        self.cmffm = (
            CMFFM(channels, heads, kv_stride=config.kv_stride, printed_eq19=config.printed_eq19)
            if config.cmffm
            else None
        )
        if config.sum_path:  # only its key counts: a state dict of the other form would fit, and mean something else
            self.register_buffer("sum_path", torch.ones(1))
        if config.sum_path and self.cmffm is not None:  # without CMFFM, the blocks end in a sum already
            self.adds_sum = True
            nn.init.constant_(self.cmffm.norm.weight, FIRST_GAIN)  # type: ignore[arg-type]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b + self._blocks(a, b) if self.adds_sum else self._blocks(a, b)

    def _blocks(self, a: Tensor, b: Tensor) -> Tensor:
        if self.printed_eq3:
            a, b = _enhance_across_modalities(a, b, *self.efem)  # type: ignore[arg-type]
        elif self.efem:
            a, b = self.efem[0](a), self.efem[1](b)
        if self.msffm:
            a, b = self.msffm[0](a), self.msffm[1](b)
        return a + b if self.cmffm is None else self.cmffm(a, b)


def _enhance_across_modalities(a: Tensor, b: Tensor, efem_a: EFEM, efem_b: EFEM) -> tuple[Tensor, Tensor]:
    """Eq. 3 as printed: a's edges come from both streams' local means, and b's from both streams' local maxima."""
    smooth_a, smooth_b = efem_a.smooth(a), efem_b.smooth(b)
    mix_a, mix_b = efem_a.mix(), efem_b.mix()
    means_only, maxima_only = mix_a.new_ones(()), mix_a.new_zeros(())
    # Means are linear, so the streams can be blended before pooling. Maxima are blended after the convolution.
    edge_a = hybrid_pool_diff_conv(mix_a * smooth_a + (1 - mix_a) * smooth_b, a, means_only, efem_a.edge.weight)
    from_a, from_b = (hybrid_pool_diff_conv(x, b, maxima_only, efem_b.edge.weight) for x in (smooth_a, smooth_b))
    return efem_a.enhance(a, edge_a), efem_b.enhance(b, mix_b * from_a + (1 - mix_b) * from_b)
