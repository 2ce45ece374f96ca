"""torchvision's RetinaNet on RGB-thermal frames: two timm streams, fused by MAGE and BiTE at strides 8, 16 and 32."""

from collections import OrderedDict

import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection import RetinaNet
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from fusedops.nn import MAGE, BiTE


class TwoStreamBackbone(nn.Module):
    def __init__(self, name: str, out_channels: int, pretrained: bool) -> None:
        super().__init__()
        self.rgb, self.thermal = (
            timm.create_model(name, pretrained=pretrained, in_chans=count, features_only=True, out_indices=(-3, -2, -1))
            for count in (3, 1)
        )
        widths = self.rgb.feature_info.channels()
        # MAGE gives two maps, and BiTE takes them as a pair.
        self.fusions = nn.ModuleList(nn.Sequential(MAGE(width), BiTE(width)) for width in widths)
        self.fpn = FeaturePyramidNetwork(widths, out_channels, LastLevelP6P7(out_channels, out_channels))
        self.out_channels = out_channels

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pairs = zip(self.rgb(images[:, :3]), self.thermal(images[:, 3:]))
        fused = [fuse(pair) for fuse, pair in zip(self.fusions, pairs)]
        return self.fpn(OrderedDict(zip("345", fused)))


def two_stream_retinanet(
    num_classes: int, backbone: str = "resnet18", width: int = 256, size: int = 640, pretrained: bool = False
) -> RetinaNet:
    """It takes images with channels R, G, B and thermal. `pretrained` downloads the streams' weights."""
    streams = TwoStreamBackbone(backbone, width, pretrained)
    return RetinaNet(streams, num_classes, min_size=size, max_size=size, image_mean=[0.5] * 4, image_std=[0.25] * 4)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = two_stream_retinanet(num_classes=3, backbone="resnet10t", width=64, size=96).to(device)
    images = list(torch.rand(2, 4, 96, 96, device=device))
    target = {"boxes": torch.tensor([[16.0, 8, 56, 72]], device=device), "labels": torch.tensor([1], device=device)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(5):
        loss = sum(model(images, [target] * len(images)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
