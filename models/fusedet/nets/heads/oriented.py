"""An oriented box as numbers that change smoothly as it turns, whichever corner comes first.

A rectangle of sides w and h at the angle t has

    stretch = log(w / h) · (cos 2t, sin 2t)    which vanishes for a square
    phase   = (cos 4t, sin 4t)                 which gives any rectangle's angle up to a quarter turn

Neither changes when t grows by a quarter turn and w and h swap, so nothing wraps. The head's usual box gives the
centre, the area and, by its aspect, the stretch's first number. Three more outputs give the second, and the phase.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.boxes import areas, centres, ciou_loss, corners_of, sides

TURN_OUTPUTS = 3
UPRIGHT = (0.0, 0.5, 0.0)  # outputs that leave the usual box as it is
MAX_SLANT = 6.0  # of the stretch's second number, as the usual box's aspect is bounded
ASKEW_WEIGHT = 0.5  # about the IoU that a box loses for each unit of stretch across the true axes


class Rectangles(NamedTuple):
    centre: Tensor
    side: Tensor
    """That of the square with the same area."""
    stretch: Tensor
    """log(w / h), where w lies along `axis`."""
    axis: Tensor
    """(cos t, sin t)."""

    @classmethod
    def of(cls, boxes: Tensor) -> "Rectangles":
        """From rows of four corners. Labels are not exact rectangles, so each direction counts by its length."""
        a, b, c, d = corners_of(boxes).unbind(-2)
        first, second = b - a + c - d, d - a + c - b
        lengths = torch.stack([first.norm(dim=-1), second.norm(dim=-1)], dim=-1)
        doubled = _squared(first) - _squared(second)
        angle = torch.atan2(doubled[..., 1], doubled[..., 0]) / 2
        stretch = (lengths[..., 0] / lengths[..., 1]).log()
        return cls(centres(boxes), areas(boxes).sqrt(), stretch, _unit(angle))

    @property
    def upright(self) -> Tensor:
        """The usual box that the head should give."""
        return _box(self.centre, self.side, self.stretch * _squared(self.axis)[..., 0])


def turned(upright: Tensor, turns: Tensor) -> Tensor:
    """Rows of four corners, clockwise, from the head's usual boxes and its three more outputs."""
    side, stretch = _shape(upright, turns)
    phase = turns[..., 1:] + _squared(stretch)  # a long box's stretch tells its angle as well
    axis = _unit(torch.atan2(phase[..., 1], phase[..., 0]) / 4)
    half, centre = _half_sides(side, (stretch * _squared(axis)).sum(-1)), centres(upright)
    along, across = axis * half[..., :1], _normal(axis) * half[..., 1:]
    return torch.cat(
        [centre - along - across, centre + along - across, centre + along + across, centre - along + across], dim=-1
    )


def oriented_losses(upright: Tensor, turns: Tensor, wanted: Rectangles) -> tuple[Tensor, Tensor]:
    """The box's misfit, which is CIoU's along the true axes plus the stretch across them, and the phase's."""
    side, stretch = _shape(upright, turns)
    doubled, apart = _squared(wanted.axis), centres(upright) - wanted.centre
    found = _box(_along(apart, wanted.axis), side, (stretch * doubled).sum(-1))
    true = _box(torch.zeros_like(wanted.centre), wanted.side, wanted.stretch)
    askew = (stretch * _normal(doubled)).sum(-1).abs()
    return ciou_loss(found, true) + ASKEW_WEIGHT * askew, (turns[..., 1:] - _squared(doubled)).square().sum(-1)


def _shape(upright: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    width, height = sides(upright).unbind(-1)
    slant = MAX_SLANT * torch.tanh(turns[..., 0] / MAX_SLANT)
    return width.sqrt() * height.sqrt(), torch.stack([(width / height).log(), slant], dim=-1)


def _half_sides(side: Tensor, stretch: Tensor) -> Tensor:
    return side[..., None] / 2 * (torch.stack([stretch, -stretch], dim=-1) / 2).exp()


def _box(centre: Tensor, side: Tensor, stretch: Tensor) -> Tensor:
    half = _half_sides(side, stretch)
    return torch.cat([centre - half, centre + half], dim=-1)


def _unit(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], dim=-1)


def _normal(vector: Tensor) -> Tensor:
    return torch.stack([-vector[..., 1], vector[..., 0]], dim=-1)


def _along(vector: Tensor, axis: Tensor) -> Tensor:
    return torch.stack([(vector * axis).sum(-1), (vector * _normal(axis)).sum(-1)], dim=-1)


def _squared(vector: Tensor) -> Tensor:
    """As a complex number: the angle doubles."""
    x, y = vector[..., 0], vector[..., 1]
    return torch.stack([x * x - y * y, 2 * x * y], dim=-1)
