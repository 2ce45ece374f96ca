"""Which parts of the fused maps the detections rest on, as in Fig. 6 of the CMEE-Det paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.nets.backbones.encoder import Encoder
from fusedet.nets.config import STAGE_STRIDES
from fusedet.nets.detector import Detector
from fusedet.prediction.inference import detecting


def fusion_heat_maps(model: Detector, image: Tensor) -> dict[str, Tensor]:
    """For each stage, how strongly the scores depend on each place in its fused map, scaled to [0, 1].

    That is |gradient x feature|, summed over channels. The features' own size would say little, since a
    normalisation layer ends most fusions. The maps lie over the image without its padding. A one-stream baseline
    gives those of its own features, to compare with.
    """
    encoder = next(module for module in model.modules() if isinstance(module, Encoder))
    features: list[Tensor] = []

    def cut_graph(_module: Encoder, _inputs: object, maps: list[Tensor]) -> list[Tensor]:
        features.extend(fused.detach().requires_grad_() for fused in maps)
        return features

    with encoder.register_forward_hook(cut_graph), detecting(model, score_threshold=0.0), torch.enable_grad():
        pixels, [(height, width)] = model.prepare([model.pick_channels(image.to(model.mean))])
        [found] = model.detections(
            model.decode(pixels), pixels, (height, width)
        )  # calling the model gives no gradients
        # Squared, so that a few confident detections outweigh the many doubtful ones.
        gradients = torch.autograd.grad(found["scores"].square().sum(), features, materialize_grads=True)
    heat_maps = {}
    for stage, feature, gradient in zip(encoder.stages, features, gradients):
        stride = STAGE_STRIDES[int(stage)]
        weight = (feature.detach() * gradient).float().abs().sum(dim=1, keepdim=True)
        heat = F.interpolate(weight, scale_factor=stride, mode="bilinear")[0, 0, :height, :width]
        name = f"stride {stride}" + (", fused" if stage in encoder.fusions else "")
        heat_maps[name] = (heat / heat.max().clamp_min(torch.finfo().tiny)).cpu()
    return heat_maps
