"""The one process of a run, or the several that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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

    def mean(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values / self.count

    def share_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones that are saved."""
        if self.count > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    def parallel(self, model: nn.Module) -> nn.Module:
        # CSSA's scorers, and the tails of some timm models, get no gradient.
        return DistributedDataParallel(model, find_unused_parameters=True) if self.count > 1 else model


@contextmanager
def join_processes(device_name: str | None) -> Iterator[Processes]:
    """Pick this process's device and, under `torchrun`, join the others."""
    device = _usable_device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
    count = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        device = _usable_device(f"cuda:{os.environ['LOCAL_RANK'] if count > 1 else device.index or 0}")
        torch.cuda.set_device(device)
    if count == 1:
        yield Processes(device)
        return
    with ExitStack() as stack:
        if not dist.is_initialized():  # else the group is the caller's, who may train more than once in it
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Processes(device, dist.get_rank(), count)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
