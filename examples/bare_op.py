"""One op in a module of your own. It runs as Triton kernels on a GPU, and as PyTorch anywhere else."""

import torch
from torch import Tensor, nn

import fusedops


class DayNightExchange(nn.Module):
    """Lets each sensor borrow from the other: by channel for the whole scene, and by pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.by_channel = nn.Linear(channels, 2 * channels)
        self.by_pixel = nn.Conv2d(channels, 2, 3, padding=1)

    def forward(self, rgb: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
        contrast = rgb - thermal
        channel_gates = self.by_channel(contrast.mean((2, 3))).sigmoid().unflatten(1, (2, -1))
        return fusedops.gated_exchange(rgb, thermal, channel_gates, self.by_pixel(contrast).sigmoid())


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    exchange = DayNightExchange(32).to(device)
    rgb, thermal = exchange(*torch.randn(2, 4, 32, 20, 20, device=device))
    (rgb * thermal).mean().backward()
    print(f"two maps of {tuple(rgb.shape)}; gradient norm {exchange.by_pixel.weight.grad.norm():.3g}")
