"""The device to work on, and the cores to feed it with."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

MOST_WORKERS, MOST_BYTES_READY = 16, 4 * 2**30
BATCHES_A_WORKER = 3  # the one in use, and two ahead
SHARED_MEMORY = Path("/dev/shm")

log = logging.getLogger("fusedet")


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


def default_workers(device: torch.device, batch_bytes: int = 1) -> int:
    """A GPU gets all but one of this process's share of the cores. A CPU needs most of them for the network.

    There are fewer where the batches that each worker holds would not fit in shared memory.
    """
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = usable_cores() // processes
    wanted = min(cores // 8 if device.type == "cpu" else max(1, cores - 1), MOST_WORKERS)
    # A third, since training's and validation's workers live side by side.
    room = shutil.disk_usage(SHARED_MEMORY).free // (3 * processes) if SHARED_MEMORY.is_dir() else MOST_BYTES_READY
    if wanted and room < min(BATCHES_A_WORKER * batch_bytes * wanted, MOST_BYTES_READY):
        log.warning("%s is small, so fewer workers decode; in Docker, raise --shm-size", SHARED_MEMORY)
    return min(wanted, min(room, MOST_BYTES_READY) // (BATCHES_A_WORKER * batch_bytes))


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the work that a GPU has queued, as a copy from unpinned memory would."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
