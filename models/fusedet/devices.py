"""The device to work on, and the cores to feed it with."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

MOST_WORKERS = 16


def usable_device(name: str | None) -> torch.device:
    """By default a CUDA GPU, if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def usable_cores() -> int:
    """What a scheduler or a container leaves this process, which may be far less than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or "max" for no limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def default_workers(device: torch.device) -> int:
    """A GPU gets all but one of this process's share of the cores. A CPU needs most of them for the network."""
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(cores // 8 if device.type == "cpu" else max(1, cores - 1), MOST_WORKERS)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the work that a GPU has queued, as a copy from unpinned memory would."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
