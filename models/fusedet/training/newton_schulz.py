"""Making many matrices near-orthogonal in few calls."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedet.cuda_streams import side_by_side

MOST_STACKS = 12  # each costs about twenty calls


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of (N, short, long) matrices towards 1 with five Newton-Schulz steps."""
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Stacks:
    """Orthogonalises batches of matrices in place. Padding with zeros changes nothing, so shapes share a stack."""

    def __init__(self, batches: Sequence[Tensor], dtype: torch.dtype) -> None:
        wide = [batch.mT if batch.shape[1] > batch.shape[2] else batch for batch in batches]
        self.members = _merged(wide)
        self.stacks = [members[0].new_zeros(_shape_of(members), dtype=dtype) for members in self.members]

    def _places(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        return [
            part[:, : batch.shape[1], : batch.shape[2]]
            for stack, members in zip(stacks, self.members)
            for part, batch in zip(stack.split([len(batch) for batch in members]), members)
        ]

    def orthogonalise(self) -> None:
        batches = [*itertools.chain(*self.members)]
        for place, batch in zip(self._places(self.stacks), batches):
            place.copy_(batch)
        for place, batch in zip(self._places(side_by_side([orthogonalise] * len(self.stacks), self.stacks)), batches):
            batch.copy_(place)


def _shape_of(batches: Sequence[Tensor]) -> tuple[int, int, int]:
    counts, shorts, longs = zip(*(batch.shape for batch in batches))
    return sum(counts), max(shorts), max(longs)


def _products(batches: Sequence[Tensor]) -> int:
    count, short, long = _shape_of(batches)
    return count * short * short * (2 * long + short)


def _merged(batches: Sequence[Tensor]) -> list[list[Tensor]]:
    """Join the two stacks whose padding costs least, until few are left."""
    stacks = [[batch] for batch in batches]
    while len(stacks) > MOST_STACKS:
        alone = [_products(stack) for stack in stacks]
        pairs = itertools.combinations(range(len(stacks)), 2)
        _, first, second = min((_products(stacks[a] + stacks[b]) - alone[a] - alone[b], a, b) for a, b in pairs)
        stacks[first] += stacks.pop(second)
    return stacks
