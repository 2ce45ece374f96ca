"""A detector's training step and inference as trials, on random frames and boxes."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import StochasticDepth

import fusedet
import fusedops
from fusedet.batch import slots_for
from fusedet.boxes import Boxes
from fusedet.nets.detector import Detector
from fusedet.training.capture import CapturedStep
from fusedet.training.processes import Processes
from fusedet.training.recipes import get_recipe
from fusedet.training.state import TrainState
from fusedet.training.step import Step
from fusedops.cases import Setting
from kernels_bench.timing.trials import Case, Groups, Trial, WrongResult
from kernels_bench.timing.variants import REFERENCE, Variant

CLASSES, BOXES_PER_IMAGE = 3, 8
# Small enough that the timed steps leave the weights near where they started.
LR_FACTOR = 1e-4
STEPS_PER_READ = 16


def detector_case(model: str, task: str, setting: Setting, variants: Sequence[str], compiler: str) -> Case:
    training = task == "training"

    @functools.cache
    def prototype() -> Detector:
        return _prototype(model, setting, calibrate=not training)

    def build(variant: Variant, dtype: torch.dtype) -> Trial:
        weights = torch.promote_types(dtype, torch.float32)
        detector: Any = copy.deepcopy(prototype()).train(training)
        variant.switch(detector.to(setting.device, weights, memory_format=torch.channels_last))
        if variant.compiled:
            detector.compile_features(backend=compiler, dynamic=False)
        images, targets = _batch(setting)
        runner = _Runner(detector, images.to(weights), targets, dtype)
        if variant is REFERENCE:  # It is in a wider dtype, where a graph kept for backward might not fit.
            return Trial(torch.no_grad()(runner.features), {})
        return runner.training_trial() if training else runner.inference_trial()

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
        self.detector, self.images, self.amp = detector, images, dtype if dtype.itemsize == 2 else None
        batch = detector.batch([detector.pick_channels(image) for image in images], targets)
        self.batch = batch._replace(pixels=batch.pixels.to(dtype)).with_slots(slots_for(BOXES_PER_IMAGE))
        # A CUDA graph can't hold autocast's cached weights.
        options: dict[str, Any] = {"dtype": dtype, "enabled": self.amp is not None, "cache_enabled": False}
        self.autocast = functools.partial(torch.autocast, images.device.type, **options)

    def training_trial(self) -> Trial:
        """The trainer's own step, with the default recipe."""
        recipe = get_recipe("default", self.detector.config.name)
        self.detector.sample_rois(recipe.rois)
        state = TrainState(self.detector, recipe, self.amp)
        step = Step(state, Processes(state.device))
        step.schedule(LR_FACTOR)

        def captured() -> Callable[[], list[Tensor]]:
            said: list[str] = []
            replayed = CapturedStep(step, said.append)
            (call := self._stepping(replayed))()
            if replayed.graphs is None:
                raise RuntimeError(" ".join(said))
            return call

        held = [state.grad, self.batch.pixels, *itertools.chain(*state.tensors().values())]
        eager = self._stepping(CapturedStep(step, print, capture=False))
        return Trial(self.features, {"step": eager}, (), sum(x.nbytes for x in held), {"step": captured})

    def _stepping(self, step: CapturedStep) -> Callable[[], list[Tensor]]:
        numbers = itertools.count()

        def call() -> list[Tensor]:
            losses = step([self.batch], seed=(number := next(numbers)))
            if number % STEPS_PER_READ == 1 and not losses.isfinite().all():  # The loop, too, reads now and then.
                raise WrongResult(f"the losses are {losses.tolist()}")
            return [losses]

        return call

    def inference_trial(self) -> Trial:
        held = sum(x.nbytes for x in (self.images, *self.detector.parameters()))
        steps = {"predict": self.predict, "network": self.network_outputs}
        return Trial(torch.no_grad()(self.features), steps, ["network"], held)

    def features(self) -> Groups:
        """The backbone's maps, finest first, which hold all that the variants compute differently."""
        with self.autocast():
            maps = self.detector.backbone(self.batch.pixels)
        return [[x.detach()] for x in (maps.values() if isinstance(maps, dict) else maps)]

    def predict(self) -> list[Tensor]:
        with torch.no_grad(), self.autocast():
            return [found["boxes"] for found in self.detector(self.images)]

    def network_outputs(self) -> list[Tensor]:
        with torch.no_grad(), self.autocast():
            return self.detector.features(self.batch.pixels)
