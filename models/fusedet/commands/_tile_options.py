"""The flags that cut large frames into tiles."""

from typing import Annotated

import typer

Tile = Annotated[bool, typer.Option("--tile", help="Cut frames into tiles of the model's size, and don't shrink them.")]
TileOverlap = Annotated[
    float, typer.Option(help="The least share of a tile's side that it has in common with the next.")
]
