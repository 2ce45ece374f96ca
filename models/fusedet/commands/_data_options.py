"""The flags that say how to read a data set, shared by the commands that take one."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedet.data.palettes import CHOICES

DataArgument = Annotated[Path, typer.Argument(help="The data set's folder as it was unpacked, or its YAML file.")]

_FLAGS: dict[str, tuple[Any, str, str]] = {
    "classes": (str, "--classes", "The classes to keep, in order, between commas. Names YOLO ids if no file does."),
    "boxes": (str, "--boxes", "horizontal, or oriented to keep the labels' angles."),
    "labels": (str, "--labels", "Whose boxes count where each sensor has its own: thermal (the default) or rgb."),
    "bgr": (bool, "--bgr/--no-bgr", "The colour channels of .npy frames are stored as B, G, R."),
    "thermal_range": (
        tuple[float, float],
        "--thermal-range",
        "The 16-bit thermal values that map to black and white. By default each frame's own.",
    ),
    "palette": (str, "--palette", f"False-colour thermal: {', '.join(CHOICES)}. none takes its brightness."),
    "align": (str, "--align", "A file with the 3x3 homography from thermal to RGB pixels, or none."),
    "layout": (str, "--layout", "The layout's name, where a folder fits several."),
    "fold": (int, "--fold", "Which of VEDAI's folds gives the splits (1 by default)."),
    "holdout": (float, "--holdout", "The share held out of a set with neither val nor test (0.2 by default)."),
    "authors_split": (
        bool,
        "--authors-split/--no-authors-split",
        "Split the tri-modal set as its authors did. By default only for a converted checkpoint.",
    ),
    "sensor": (str, "--sensor", "The set has one sensor only, and this is it: thermal or rgb."),
    "stretch": (bool, "--stretch", "Resize thermal to the RGB frame however much their shapes differ."),
    "skip_bad": (bool, "--skip-bad", "Leave out, and name, the pairs that would otherwise stop the run."),
}


def with_data_options(command: Callable[..., None], names: tuple[str, ...] = tuple(_FLAGS)) -> Callable[..., None]:
    """Decorate a command that has a keyword-only parameter `data_options: dict[str, Any]`.

    The command line shows the data flags in its place, and the command gets those that were given, ready for
    `open_splits(data, **data_options)`. A flag that the command has a parameter for is left to it.
    """
    names = tuple(name for name in names if name not in inspect.signature(command).parameters)

    @functools.wraps(command)
    def with_flags(*arguments: Any, **keywords: Any) -> None:
        given = {name: value for name in names if (value := keywords.pop(name, None)) is not None}
        if "classes" in given:
            given["classes"] = [name.strip() for name in given["classes"].split(",") if name.strip()]
        command(*arguments, **keywords, data_options=given)

    parameters = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "data_options"]
    for name in names:
        kind, flag, meaning = _FLAGS[name]
        option = typer.Option(flag, help=meaning, rich_help_panel="Data", show_default=False)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
