from pathlib import Path
from typing import Annotated

import typer

from fusedet.nets.released import convert
from fusedet.nets.weights import save_model


def command(
    theirs: Annotated[Path, typer.Argument(help="A .pth file made by the tri-modal authors' released code.")],
    ours: Annotated[Path, typer.Argument(help="The .safetensors file to write.")],
    classes: Annotated[str | None, typer.Option(help="The class names, in order, between commas.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Import a checkpoint of the tri-modal authors' model. Its size and class count are read from its shapes."""
    if ours.exists() and (not overwrite or ours.samefile(theirs)):
        raise FileExistsError(f"{ours} already exists; choose another name, or give --overwrite for an older output")
    model = convert(theirs, [name.strip() for name in classes.split(",")] if classes else None)
    ours.parent.mkdir(parents=True, exist_ok=True)
    save_model(model, ours)
    print(f"saved {ours}: {model.config.name} with the cmx fusion; classes: {', '.join(model.classes)}")
