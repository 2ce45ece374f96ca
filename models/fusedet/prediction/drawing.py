"""Pictures of frames with their boxes, one panel a modality."""

import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import torch
from matplotlib import colormaps, font_manager
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.v2.functional import to_pil_image

from fusedet.boxes import Boxes, corners_of, is_oriented, rows_of
from fusedet.files import write_atomically
from fusedet.modalities import CHANNELS, modalities_in

_SMALLEST_PANEL = 320
_GAP = 4
_BACKDROP = (32, 32, 32)
_COLOURS = (
    "#ffd60a",
    "#00e5ff",
    "#ff4d6d",
    "#70e000",
    "#ff9f1c",
    "#c77dff",
    "#4cc9f0",
    "#ff8fab",
    "#b5e48c",
    "#f8f9fa",
)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def _draw_boxes(panel: Image.Image, objects: Boxes, classes: Sequence[str], zoom: float) -> None:
    draw, font = ImageDraw.Draw(panel), _font(max(10, max(panel.size) // 60))
    scores = objects["scores"].tolist() if "scores" in objects else [None] * len(objects["labels"])
    boxes, width = rows_of(objects) * zoom, max(1, max(panel.size) // 320)
    rows = list(zip(corners_of(boxes).tolist(), objects["labels"].tolist(), scores))
    for corners, label, score in reversed(rows):  # the best detection comes first, and is drawn on top
        colour = _COLOURS[label % len(_COLOURS)]
        if is_oriented(boxes):
            draw.line([*map(tuple, corners + corners[:2])], colour, width, joint="curve")
        else:
            draw.rectangle(corners[0] + corners[2], outline=colour, width=width)
        x, y = min(corners, key=lambda corner: corner[::-1])  # the topmost
        text = classes[label] if score is None else f"{classes[label]} {score:.2f}"
        *_, text_width, text_height = draw.textbbox((0, 0), text, font)
        corner = max(0, min(x, panel.width - text_width)), max(0, y - text_height - 1)
        draw.text(corner, text, colour, font, stroke_width=1, stroke_fill="black")


def panels(image: torch.Tensor) -> list[Image.Image]:
    """A (C, H, W) image's modalities as RGB pictures. Small frames are enlarged so that text fits on them."""
    zoom = -(-_SMALLEST_PANEL // max(image.shape[1:]))
    pixels = image.detach().float().clamp(0, 1).mul(255).round().byte().cpu()
    planes = pixels.split([len(CHANNELS[name]) for name in modalities_in(len(pixels))])
    pictures = [to_pil_image(plane).convert("RGB") for plane in planes]
    return [picture.resize((picture.width * zoom, picture.height * zoom)) for picture in pictures]


def sheet(pictures: Sequence[Image.Image], columns: int = 2) -> Image.Image:
    """Pictures in a grid, row by row."""
    columns = min(columns, len(pictures))
    width, height = max(p.width for p in pictures) + _GAP, max(p.height for p in pictures) + _GAP
    grid = Image.new("RGB", (width * columns - _GAP, height * -(-len(pictures) // columns) - _GAP), _BACKDROP)
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * width, index // columns * height))
    return grid


def save_picture(picture: Image.Image, path: Path) -> None:
    """In the format that the name ends with."""
    content = io.BytesIO()
    picture.save(content, Image.registered_extensions()[path.suffix.lower()], quality=90)
    write_atomically(path, content.getvalue(), durably=False)


def caption(picture: Image.Image, text: str) -> Image.Image:
    font = _font(max(11, picture.height // 30))
    ImageDraw.Draw(picture).text((3, 2), text, "white", font, stroke_width=1, stroke_fill="black")
    return picture


def side_by_side(image: torch.Tensor, objects: Boxes, classes: Sequence[str]) -> Image.Image:
    """RGB, thermal and any event panel in a row, each with the boxes of a target or of a model's output."""
    pictures = panels(image)
    for picture in pictures:
        _draw_boxes(picture, objects, classes, picture.width / image.shape[2])
    return sheet(pictures, len(pictures))


def heat_map_sheet(image: torch.Tensor, heat_maps: Mapping[str, torch.Tensor]) -> Image.Image:
    """A row for each modality: the frame, then the frame under each named (H, W) map of values in [0, 1]."""
    cells = []
    for picture in panels(image):
        cells.append(picture)
        for name, heat in heat_maps.items():
            colours = Image.fromarray(colormaps["turbo"](heat.numpy(), bytes=True)).convert("RGB")
            cells.append(caption(Image.blend(picture, colours.resize(picture.size), 0.5), name))
    return sheet(cells, len(heat_maps) + 1)
