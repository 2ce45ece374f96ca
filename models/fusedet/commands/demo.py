from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from fusedet.data import open_dataset, synthetic
from fusedet.evaluation import evaluate
from fusedet.files import check_unused, chosen_or_unused
from fusedet.nets.weights import load_model
from fusedet.nets.zoo import family_of, model_config
from fusedet.prediction import drawing
from fusedet.prediction.inference import detect, detecting
from fusedet.training import parity
from fusedet.training.run import train
from fusedops.runtime.hardware import why_kernels_do_not_suit

SIZE = 96
SCHEDULES = {"cmee": {"epochs": 10, "batch": 16}, "trimodal": {"epochs": 2, "batch": 4}}
ORIENTED_SCHEDULE = {"epochs": 16, "batch": 8}  # angles take more steps to learn
FRAMES_SHOWN = 8


def command(
    model: Annotated[str, typer.Option(help="The detector. A trimodal one also gets an event channel.")] = "cmee-n",
    boxes: Annotated[str, typer.Option(help="horizontal, or oriented for objects at any angle.")] = "horizontal",
    out: Annotated[Path | None, typer.Option(help="Where to write. By default a new folder under runs/.")] = None,
    epochs: Annotated[int | None, typer.Option(help="By default, enough to learn the set.")] = None,
    seed: Annotated[int, typer.Option(help="Decides the frames and the training.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier demo in --out.")] = False,
) -> None:
    """Generate a small day-and-night set, train on it, draw the detections, and check the kernels."""
    family = family_of(model)
    model_config(model, classes=synthetic.CLASSES, boxes=boxes)  # refuses before anything is written
    with chosen_or_unused(out, Path("runs/demo")) as out:
        check_unused(out, overwrite)
        out.mkdir(parents=True, exist_ok=True)
    data = synthetic.generate(
        out / "data", size=SIZE, event=family == "trimodal", oriented=boxes == "oriented", seed=seed
    )
    print(f"generated {data}: RGB is dark at night, and by day thermal misses about half of the objects")

    schedule = ORIENTED_SCHEDULE if boxes == "oriented" else SCHEDULES[family]
    schedule = schedule | ({} if epochs is None else {"epochs": epochs})
    result = train(data, out, model, size=SIZE, boxes=boxes, seed=seed, overwrite=overwrite, **schedule)
    print(f"held-out mAP50 {result['mAP50']:.3f}, mAP {result['mAP']:.3f}")

    detector, val = load_model(out), open_dataset(data, "val", boxes=boxes)
    for sensor in detector.modalities:
        print(f"  with {sensor} blanked: mAP50 {evaluate(detector, val, blank=sensor).map50:.3f}")
    images = [val[index][0] for index in range(0, len(val), len(val) // FRAMES_SHOWN)]
    with detecting(detector, score_threshold=0.4):
        found = detect(detector, images)
    pictures = [drawing.side_by_side(image, own, detector.classes) for image, own in zip(images, found)]
    drawing.save_picture(drawing.sheet(pictures), out / "detections.png")
    print(f"saved {out / 'detections.png'}")
    _check_kernels(model)


def _check_kernels(model: str) -> None:
    if find_spec("triton") is None:
        print("Triton is not installed, so the kernels were not run: the ops took their PyTorch form")
        return
    on_gpu = torch.cuda.is_available() and not why_kernels_do_not_suit(torch.device("cuda", 0))
    print(f"one step through the Triton kernels, {'on the GPU' if on_gpu else 'in the interpreter'} ...", flush=True)
    loss, gradients = parity.step_differences(model, "cuda") if on_gpu else parity.differences_in_interpreter(model)
    print(f"  relative difference from PyTorch: loss {loss:.1e}, gradients {gradients:.1e}")
    if not gradients < parity.GRADIENT_TOLERANCE:
        raise ValueError("the kernels disagree with PyTorch; `python -m fusedops` says which, and what to do")
