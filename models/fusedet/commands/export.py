import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import Tensor

from fusedet.commands._data_options import with_data_options
from fusedet.commands._model_options import (
    Conf,
    MaxDetections,
    NmsIou,
    Overwrite,
    RunArgument,
    Size,
    load_for_inference,
)
from fusedet.data.options import CAMERA_OPTIONS
from fusedet.data.record import load_data_record, open_as_trained
from fusedet.files import claimed_file, run_folder
from fusedet.training.folder import EXPORT_NAME

_SAMPLES = 3


def _frame_size(text: str | None, recorded: list[int] | None, size: int | None) -> tuple[int, int]:
    if text is not None:
        if not (match := re.fullmatch(r"(\d+)\s*[xX×,]\s*(\d+)", text.strip())):
            raise ValueError(f"--frame must be WIDTHxHEIGHT, such as 640x512, got {text!r}")
        return int(match[1]), int(match[2])
    if recorded:
        return recorded[0], recorded[1]
    if size:
        return size, size
    raise ValueError("this model keeps frames at their own size; give your camera's as --frame WIDTHxHEIGHT")


def _sample_images(run: Path, data: Path, data_options: dict[str, Any]) -> list[Tensor]:

    dataset = open_as_trained(run, data, "val", data_options)
    busiest = sorted(range(len(dataset)), key=lambda index: -len(dataset.frames[index].objects))
    return [dataset[index][0] for index in busiest[:_SAMPLES]]


@with_data_options
def command(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(help="The .onnx file or its folder. By default RUN/model.onnx.")] = None,
    frame: Annotated[
        str | None, typer.Option(help="Your camera's frame as WIDTHxHEIGHT. By default that of the training data.")
    ] = None,
    nms: Annotated[bool, typer.Option(help="End the graph with NMS. CMEE-Det can do without.")] = True,
    conf: Conf = 0.25,
    nms_iou: NmsIou = None,
    max_detections: MaxDetections = 300,
    size: Size = None,
    batch: Annotated[int, typer.Option(min=1, max=64, help="The graph's batch size.")] = 1,
    opset: Annotated[int, typer.Option(min=16, max=20, help="The ONNX opset.")] = 17,
    data: Annotated[Path | None, typer.Option(help="Also check the graph on val frames of this data set.")] = None,
    overwrite: Overwrite = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Write a model as ONNX, after checking it against PyTorch in onnxruntime."""
    from fusedet.export.onnx_file import export_onnx  # the other commands start without ONNX

    model = load_for_inference(run, "cpu", size, conf, nms_iou, max_detections)
    data_options = model.config.camera | data_options
    model.config = replace(model.config, **{key: data_options[key] for key in CAMERA_OPTIONS if key in data_options})
    width, height = _frame_size(frame, load_data_record(run).get("frame_size"), model.size)
    if out is not None and not out.is_dir() and out.suffix.lower() not in ("", ".onnx"):
        raise ValueError(f"--out must be a .onnx file or a folder, got {out}")
    with claimed_file(out, run_folder(run) / EXPORT_NAME, [".onnx"], overwrite) as out:
        samples = _sample_images(run, data, data_options) if data else []
        agreement = export_onnx(model, out, (width, height), nms=nms, batch=batch, opset=opset, samples=samples)

    shape = (batch, len(model.config.channels), *model.config.scaled_size(height, width))
    print(f"saved {out}: opset {opset}, input `images` {shape}, for {width}x{height} frames")
    print(f"onnxruntime agrees with PyTorch: relative error {agreement.tensor_error:.1e} before NMS")
    if nms and agreement.detections:
        ties = "" if agreement.identical == agreement.detections else "; the rest differ as near-equal scores allow"
        print(f"{agreement.identical} of {agreement.detections} detections are the same{ties}")
    elif nms:
        print(f"nothing scored over {conf:g}, so no detections were compared; --data DATA checks on real frames")
