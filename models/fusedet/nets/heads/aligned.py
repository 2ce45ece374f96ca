"""The default loss's targets: each class's score learns how well the anchor's box fits, relative to its rivals.

The idea is task alignment (Feng et al., TOOD, 2021). Matches have the axes (image, box slot, level, anchor, corner),
and `places` says where each lies among its image's outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FIT_POWER, SCORE_POWER = 3.0, 0.5
LEAST_FIT = 0.01  # so that a box which no anchor overlaps yet still draws them
_OF_ONE_BOX = (2, 3, 4)


def score_logits(outputs: Tensor, classes: int) -> Tensor:
    """The logits of the scores that `AnchorHead.decode` gives: objectness's sigmoid times each class's."""
    objectness = outputs[..., 4:5]
    return -torch.logaddexp(-objectness, F.softplus(-objectness) - outputs[..., 5 : 5 + classes])


def uncontested(mask: Tensor, misfit: Tensor, places: Tensor, anchors: int) -> Tensor:
    """Leave each anchor to the box that it fits best, or it would learn the mean of two neighbours.

    A box that wins none keeps its best, or it would be learnt as background.
    """
    bids = misfit.masked_fill(~mask, torch.inf)
    best = bids.new_full((len(bids), anchors), torch.inf).scatter_reduce_(1, places, bids.flatten(1), "amin")
    won = mask & (bids <= best.gather(1, places).view_as(mask))
    return torch.where(won.any(_OF_ONE_BOX, keepdim=True), won, mask & (bids <= bids.amin(_OF_ONE_BOX, keepdim=True)))


def shares(mask: Tensor, fit: Tensor, logits: Tensor) -> Tensor:
    """1 for each box's best match, by fit and score together, and less for its others."""
    merit = (fit + LEAST_FIT).log() * FIT_POWER + F.logsigmoid(logits) * SCORE_POWER
    merit = merit.masked_fill(~mask, -torch.inf)
    return torch.where(mask, (merit - merit.amax(_OF_ONE_BOX, keepdim=True)).exp(), 0)


def score_loss(logits: Tensor, share: Tensor, fit: Tensor, one_hot: Tensor, places: Tensor) -> Tensor:
    """BCE on every anchor's scores. A box's best match should score its best fit, and all else that share of it."""
    wanted = ((share * fit.amax(_OF_ONE_BOX, keepdim=True))[..., None] * one_hot).flatten(1, 4)
    targets = torch.zeros_like(logits).scatter_reduce_(1, places[..., None].expand_as(wanted), wanted, "amax")
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
