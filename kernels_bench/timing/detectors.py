"""A detector's training step and inference as trials, on random frames and boxes."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import StochasticDepth

import fusedet
import fusedops
from fusedet.nets.detector import Boxes, Detector
from kernels_bench.cases import Setting
from kernels_bench.timing.trials import Case, Groups, Trial, WrongResult
from kernels_bench.timing.variants import REFERENCE, Variant

CLASSES, BOXES_PER_IMAGE = 3, 8
# Small enough that the timed steps leave the weights near where they started.
LEARNING_RATE = 1e-6


def detector_case(model: str, task: str, setting: Setting, variants: Sequence[str], compiler: str) -> Case:
    training = task == "training"

    @functools.cache
    def prototype() -> Detector:
        return _prototype(model, setting, calibrate=not training)

    def build(variant: Variant, dtype: torch.dtype) -> Trial:
        weights = torch.promote_types(dtype, torch.float32)
        detector: Any = copy.deepcopy(prototype()).train(training)
        variant.switch(detector.to(setting.device, weights, memory_format=torch.channels_last))
        for name, part in detector.named_children():
            if variant.compiled and name in ("backbone", "neck"):  # As `fusedet train --compile` does.
                part.compile(backend=compiler, dynamic=False)
        images, targets = _batch(setting)
        runner = _Runner(detector, images.to(weights), targets, dtype)
        if not training:
            return runner.inference_trial()
        trial = runner.training_trial()
        # The reference is in a wider dtype, where a graph kept for backward might not fit.
        return replace(trial, evidence=torch.no_grad()(trial.evidence)) if variant is REFERENCE else trial

    main_step = "step" if training else "predict"
    return Case(f"{model} {task}", setting, variants, build, main_step, ("images", setting.shape[0]), has_layers=True)


def _batch(setting: Setting) -> tuple[Tensor, list[Boxes]]:
    torch.manual_seed(1)
    batch, _, height, width = setting.shape
    corners = torch.rand(batch, BOXES_PER_IMAGE, 2) * 0.65
    boxes = torch.cat([corners, corners + 0.05 + 0.3 * torch.rand_like(corners)], dim=2)
    boxes = (boxes * torch.tensor([width, height, width, height])).to(setting.device)
    labels = torch.randint(CLASSES, (batch, BOXES_PER_IMAGE), device=setting.device)
    targets = [{"boxes": own_boxes, "labels": own_labels} for own_boxes, own_labels in zip(boxes, labels)]
    return torch.rand(setting.shape, device=setting.device), targets


def _prototype(model: str, setting: Setting, calibrate: bool) -> Detector:
    """The weights that every variant starts from, kept on the CPU so that they count in no peak."""
    torch.manual_seed(0)
    detector = fusedet.create_model(model, CLASSES, size=max(setting.shape[2:]))
    for module in detector.modules():
        if isinstance(module, StochasticDepth):  # Off, so that all variants compute the same function.
            module.p = 0.0
        elif isinstance(module, torch.nn.BatchNorm2d) and calibrate:
            module.momentum = 1.0
    if calibrate:
        # With BatchNorm's initial statistics, activations shrink layer by layer into denormals.
        with torch.no_grad(), fusedops.use_backend("torch"):
            detector.to(setting.device)(*_batch(setting))
    return detector.cpu()


class _Runner:
    def __init__(self, detector: Any, images: Tensor, targets: list[Boxes], dtype: torch.dtype) -> None:
        self.detector, self.images, self.targets = detector, images, targets
        self.padded = detector.prepare([detector.pick_channels(image) for image in images])[0]
        self.parameters = list(detector.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
        # A CUDA graph can't hold autocast's cached weights.
        options: dict[str, Any] = {"dtype": dtype, "enabled": dtype.itemsize == 2, "cache_enabled": False}
        self.autocast = functools.partial(torch.autocast, images.device.type, **options)
        # Only CMEE-Det has a part that never waits on the host.
        self.capturable = ["network"] if detector.one_stage else []
        self.weight_bytes = sum(weight.nbytes for weight in self.parameters)

    def training_trial(self) -> Trial:
        steps = {"step": self.step} | dict.fromkeys(self.capturable, self.network_gradients)
        return Trial(self.features, steps, self.capturable, 2 * self.weight_bytes + self.images.nbytes)

    def inference_trial(self) -> Trial:
        steps = {"predict": self.predict} | dict.fromkeys(self.capturable, self.network_outputs)
        return Trial(torch.no_grad()(self.features), steps, self.capturable, self.weight_bytes + self.images.nbytes)

    def features(self) -> Groups:
        """The backbone's maps, finest first, which hold all that the variants compute differently."""
        with self.autocast():
            maps = self.detector.backbone(self.padded)
        return [[x.detach()] for x in (maps.values() if isinstance(maps, dict) else maps)]

    def step(self) -> list[Tensor]:
        with self.autocast():
            losses = self.detector(self.images, self.targets)
        loss = torch.stack([term.float() for term in losses.values()]).sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # The training loop also reads the loss at every step. A gradient that isn't finite shows in the next one.
        if not loss.isfinite():
            raise WrongResult(f"the loss is {loss.item()}")
        return [loss.detach()]

    def network_gradients(self) -> Sequence[Tensor]:
        with self.autocast():
            levels = self.detector.features(self.padded)
        return torch.autograd.grad(torch.stack([level.square().mean() for level in levels]).sum(), self.parameters)

    def predict(self) -> list[Tensor]:
        with torch.no_grad(), self.autocast():
            return [found["boxes"] for found in self.detector(self.images)]

    def network_outputs(self) -> list[Tensor]:
        with torch.no_grad(), self.autocast():
            return self.detector.features(self.padded)
