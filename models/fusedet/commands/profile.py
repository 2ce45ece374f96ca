import json
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fusedet.commands._model_options import Device, Overwrite
from fusedet.data.limits import check_image_size
from fusedet.devices import usable_device
from fusedet.evaluation.cost import count_flops, count_parameters, measure
from fusedet.files import claimed_file, write_atomically
from fusedet.nets.detector import Detector
from fusedet.nets.weights import load_model
from fusedet.nets.zoo import create_model, list_models
from fusedops import get_backend
from fusedops.runtime.hardware import is_interpreting

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SIDE, _CLASSES = 640, 3
_named = partial(typer.Option, rich_help_panel="A named model, as in train")


def _model(run_or_model: str, size: int | None, options: dict[str, Any]) -> Detector:
    if run_or_model in list_models():
        return create_model(run_or_model, options.pop("num_classes", _CLASSES), size=size, **options)
    if not Path(run_or_model).exists():
        raise FileNotFoundError(
            f"{run_or_model} is neither a run, a weights file nor one of {', '.join(list_models())}"
        )
    if options:
        raise ValueError(f"--{min(options).replace('_', '-')} is for a named model; {run_or_model} has its own")
    model = load_model(run_or_model)
    if size is not None:
        model.config = replace(model.config, size=size, short_side=None)
    return model


def _print_measured(cost: dict[str, Any]) -> None:
    print("on {device} in {dtype}, batch {batch}, backend {backend}, torch {torch}".format_map(cost))
    for name, timing in cost["latency_ms"].items():
        median, spread = timing.values()
        speed = f"{cost['batch'] * 1e3 / median:.1f} frames/s"
        print(f"{name.replace('_', ' '):<12}{median:.2f} ms (interquartile range {spread:.2f}), {speed}")
    sizes = (f"{name.replace('_', ' ')} {n / 2**20:.1f} MiB" for name, n in cost["memory_bytes"].items() if n)
    print(f"memory      {', '.join(sizes)}")


def command(
    run_or_model: Annotated[str, typer.Argument(help="A run's folder, a weights file, or a name such as cmee-n.")],
    size: Annotated[int | None, typer.Option(help="Scale the long side to this. By default the model's.")] = None,
    frame: Annotated[
        tuple[int, int] | None, typer.Option(metavar="WIDTH HEIGHT", help="By default a square of --size, or of 640.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Frames in a timed call.")] = 1,
    dtype: Annotated[str, typer.Option(help=f"Of the timed model: {', '.join(_DTYPES)}.")] = "fp32",
    seconds: Annotated[float, typer.Option(min=0, help="The least that a timing takes. 0 only counts.")] = 2,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this .json file or folder.")] = None,
    overwrite: Overwrite = False,
    num_classes: Annotated[int | None, _named(help=f"{_CLASSES} by default.")] = None,
    fusion: Annotated[str | None, _named()] = None,
    stages: Annotated[str | None, _named()] = None,
    modalities: Annotated[str | None, _named()] = None,
    streams: Annotated[int | None, _named()] = None,
    boxes: Annotated[str | None, _named()] = None,
    width: Annotated[float | None, _named()] = None,
    heads: Annotated[int | None, _named()] = None,
    kv_stride: Annotated[int | None, _named()] = None,
    backbone: Annotated[str | None, _named()] = None,
) -> None:
    """Count a model's parameters and GFLOPs, and measure its latency and memory."""
    options: dict[str, Any] = {"num_classes": num_classes, "fusion": fusion, "stages": stages, "modalities": modalities}
    options |= {"streams": streams, "boxes": boxes, "width": width, "heads": heads}
    options |= {"kv_stride": kv_stride, "backbone": backbone}
    if dtype not in _DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}; choose from {', '.join(_DTYPES)}")
    place = usable_device(device)
    if seconds and is_interpreting() and (get_backend() == "triton" or place.type == "cuda"):
        raise ValueError("Triton's interpreter would run the kernels, and its time is no latency; give --seconds 0")
    model = _model(run_or_model, size, {name: value for name, value in options.items() if value is not None})
    across, down = frame or (model.size or _SIDE,) * 2
    check_image_size("--frame", across, down)
    seen = model.config.padded_size(*model.config.scaled_size(down, across))[::-1]

    parameters, flops = count_parameters(model), count_flops(model, (down, across))
    cost: dict[str, Any] = {"model": model.config.name, "frame": [across, down], "input": seen}
    cost |= {"parameters": parameters, "gflops": {name: count / 1e9 for name, count in flops.items()}}
    print(f"{model.config.name}: a {across}x{down} frame, which the network sees as {seen[0]}x{seen[1]}")
    print(f"parameters  {parameters['all'] / 1e6:.2f} M (fusion {parameters['fusion'] / 1e6:.2f} M)")
    print("GFLOPs      {all:.2f} (fusion {fusion:.2f}, attention {attention:.2f})".format_map(cost["gflops"]))
    if seconds:
        threads = f"{place} ({torch.get_num_threads()} threads)"
        cost |= {"device": torch.cuda.get_device_name(place) if place.type == "cuda" else threads, "dtype": dtype}
        cost |= {"batch": batch, "backend": get_backend(), "torch": torch.__version__}
        cost |= measure(model.to(place), (down, across), batch, _DTYPES[dtype], seconds)
        _print_measured(cost)
    if out is not None:
        with claimed_file(out, Path("profile.json"), [".json"], overwrite) as path:
            write_atomically(path, json.dumps(cost | {"version": version("fusedops")}, indent=1).encode())
        print(f"saved {path}")
