"""The flags of the commands that run a trained model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fusedet.devices import usable_device
from fusedet.nets.detector import Detector
from fusedet.nets.weights import load_model

RunArgument = Annotated[Path, typer.Argument(help="A run's folder, or a weights file.")]
Conf = Annotated[float, typer.Option(min=0, max=1, help="Detections must score above this.")]
NmsIou = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="NMS overlap: 0.6 for CMEE-Det and 0.5 for the tri-modal detector by default."),
]
MaxDetections = Annotated[int, typer.Option(min=1, help="The most detections in one image.")]
Size = Annotated[int | None, typer.Option(help="Scale the long side to this. By default as in training.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, mps ... By default a CUDA GPU if there is one.")]
Workers = Annotated[int | None, typer.Option(min=0, help="Decoding processes. By default as the cores allow.")]
Images = Annotated[int, typer.Option(min=1, help="Images a step, or fewer if they are very large.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Write over earlier results at --out.")]


def load_for_inference(
    run: Path, device: str | None, size: int | None, conf: float, nms_iou: float | None, max_detections: int
) -> Detector:

    model = load_model(run, usable_device(device))
    if size is not None:
        model.config = replace(model.config, size=size, short_side=None)
    model.score_threshold, model.max_detections = conf, max_detections
    if nms_iou is not None:
        model.nms_iou = nms_iou
    return model
