"""Where the fused features respond, as in Fig. 6 of the CMEE-Det paper."""

import torch
import torch.nn.functional as F

from fusedet.config import STAGE_STRIDES
from fusedet.inference import Detections, detect
from fusedet.nets.detector import Detector
from fusedet.nets.encoder import Encoder


def detect_with_heat_maps(model: Detector, image: torch.Tensor) -> tuple[Detections, dict[str, torch.Tensor]]:
    """An image's detections, and for each stage the RMS over channels of its fused map, scaled to [0, 1].

    The maps lie over the image without its padding. A one-stream baseline gives its own features, to compare with.
    """
    encoder = next(module for module in model.modules() if isinstance(module, Encoder))
    features: list[torch.Tensor] = []
    with encoder.register_forward_hook(lambda _module, _inputs, maps: features.extend(maps)):
        [detections] = detect(model, [image])
    height, width = model.config.scaled_size(image.shape[1], image.shape[2])
    heat_maps = {}
    for stage, feature in zip(encoder.stages, features):
        stride = STAGE_STRIDES[int(stage)]
        energy = feature.detach().float().square().mean(dim=1, keepdim=True).sqrt()
        heat = F.interpolate(energy, scale_factor=stride, mode="bilinear")[0, 0, :height, :width]
        name = f"stride {stride}" + (", fused" if stage in encoder.fusions else "")
        heat_maps[name] = ((heat - heat.min()) / (heat.max() - heat.min()).clamp_min(1e-12)).cpu()
    return detections, heat_maps
