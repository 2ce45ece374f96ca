"""Channel Switching and Spatial Attention."""

import torch
from torch import Tensor, nn

from fusedops.nn.common import Pair, two_maps
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of


class CSSA(nn.Module):
    """Two maps in, one out: a channel that scores under `threshold` is taken from the other stream."""

    def __init__(self, channels: int, threshold: float = 0.5) -> None:
        super().__init__()
        arguments.positive_int("channels", channels)
        if not 0 <= arguments.number("threshold", threshold) <= 1:
            raise ValueError(f"threshold must be between 0 and 1, got {threshold}")
        self.channels, self.threshold = channels, threshold
        self.score = nn.ModuleList(nn.Conv1d(1, 1, 3, padding=1, bias=False) for _ in range(2))

    def forward(self, a: Pair, b: Tensor | None = None) -> Tensor:
        a, b = two_maps(a, b, self.channels)
        logits = [score(x.detach().mean((2, 3))[:, None])[:, 0, :, None, None] for score, x in zip(self.score, (a, b))]
        # In 16 bits, a score just under 0.5 would round to it.
        scores = [logit.to(torch.promote_types(logit.dtype, torch.float32)).sigmoid() for logit in logits]
        new_a = torch.where(scores[0] < self.threshold, b, a)
        new_b = torch.where(scores[1] < self.threshold, a, b)
        average = new_a / 2 + new_b / 2
        gate = average.mean(1, keepdim=True).sigmoid() * torch.maximum(new_a, new_b).amax(1, keepdim=True).sigmoid()
        # The hard switch has no gradient; a zero one keeps DistributedDataParallel from waiting for the scorers.
        return in_layout_of(average * (gate + 0 * (scores[0] + scores[1])[:, :1].to(gate.dtype)), a)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"
