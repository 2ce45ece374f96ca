"""The implementations that are timed side by side."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusedops
from kernels_bench import plain

SCORES_PER_CHUNK = 2**26


@dataclass(frozen=True)
class Variant:
    backend: str = "torch"
    attend: plain.Attend | None = None
    """How the plain form attends. None means that this is one of our own forms."""
    loop: bool = False
    compiled: bool = False
    sdpa: SDPBackend | None = None

    @contextmanager
    def scope(self) -> Iterator[None]:
        with fusedops.use_backend(self.backend), nullcontext() if self.sdpa is None else sdpa_kernel(self.sdpa):
            yield

    def switch(self, module: torch.nn.Module) -> torch.nn.Module:
        return module if self.attend is None else plain.make_plain(module, self.attend, self.loop)


def _head_by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Written-out attention that keeps no scores, so that it fits at any size and in any dtype."""
    heads = max(1, SCORES_PER_CHUNK // (q.shape[2] * k.shape[2]))
    chunks = zip(*(x.flatten(0, 1).split(heads) for x in (q, k, v)))
    outputs = [checkpoint(plain.written_out, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat(outputs).unflatten(0, q.shape[:2])


REFERENCE = Variant(attend=_head_by_head)

_sdpa = F.scaled_dot_product_attention
VARIANTS = {
    "triton": Variant("triton"),
    "triton-compiled": Variant("triton", compiled=True),
    "torch": Variant(),
    "torch-compiled": Variant(compiled=True),
    "plain": Variant(attend=plain.written_out),
    "plain-compiled": Variant(attend=plain.written_out, compiled=True),
    "plain-loop": Variant(attend=plain.written_out, loop=True),
    "sdpa": Variant(attend=_sdpa),
    "sdpa-compiled": Variant(attend=_sdpa, compiled=True),
    "sdpa-flash": Variant(attend=_sdpa, sdpa=SDPBackend.FLASH_ATTENTION),
    "sdpa-efficient": Variant(attend=_sdpa, sdpa=SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-cudnn": Variant(attend=_sdpa, sdpa=SDPBackend.CUDNN_ATTENTION),
    "sdpa-math": Variant(attend=_sdpa, sdpa=SDPBackend.MATH),
}
