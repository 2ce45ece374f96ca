"""A fusion of your own, by name, in either detector.

This script is the `fusedet` command with one more fusion:

    python examples/custom_fusion.py train DATA --fusion weighted-sum --out RUN
    python examples/custom_fusion.py eval RUN DATA
"""

import torch
from torch import Tensor, nn

import fusedet
from fusedet.commands import main


@fusedet.register_fusion("weighted-sum")
class WeightedSum(nn.Module):
    """Decides at each pixel how far to trust each sensor."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.trust = nn.Conv2d(2 * channels, 1, 3, padding=1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        trust = self.trust(torch.cat([a, b], dim=1)).sigmoid()
        return trust * a + (1 - trust) * b


if __name__ == "__main__":
    main()
