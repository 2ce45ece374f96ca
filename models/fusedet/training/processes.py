"""The one process of a run, or the several that `torchrun` started."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fusedet.devices import usable_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Run `action` in the first process alone. Every process gets its result, or its refusal."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as refusal:
                outcome[1] = refusal
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def average(self, values: Tensor) -> Tensor:
        """Replace `values` with their mean over the processes."""
        if self.count > 1:
            dist.all_reduce(values.div_(self.count))
        return values

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the first one's values."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), src=0)


@contextmanager
def join_processes(device_name: str | None) -> Iterator[Processes]:
    """Pick this process's device and, under `torchrun`, join the others."""
    device = usable_device(device_name)
    count = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        device = usable_device(f"cuda:{os.environ['LOCAL_RANK'] if count > 1 else device.index or 0}")
        torch.cuda.set_device(device)
    if count == 1:
        yield Processes(device)
        return
    with ExitStack() as stack:
        if not dist.is_initialized():  # else the group is the caller's, who may train more than once in it
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Processes(device, dist.get_rank(), count)
