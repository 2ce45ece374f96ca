"""What a result file records about the hardware and the code that it measured."""

import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

import fusedops
from fusedops.runtime import hardware, verdicts
from kernels_bench.timing.meters import Meter

CHECKOUT = Path(__file__).parents[2]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def hardware_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else cpu_name()


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def commit() -> str | None:
    if not (CHECKOUT / ".git").exists():
        return None
    command = ["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def describe(device: str) -> dict[str, Any]:
    on_gpu = device == "cuda"
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": hardware.triton_version(),
        "fusedops": fusedops.__version__,
    }
    if on_gpu:
        versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    return {
        "device": device,
        "hardware": hardware_name(device),
        "architecture": hardware.architecture(torch.device(device)),
        "cpu": f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}",
        "versions": versions,
        "source": verdicts.source_digest(),
    }


def ceilings(meter: Meter, dtype: torch.dtype) -> dict[str, Any]:
    """A large copy's bytes read and written per second, and a large product's FLOP/s, both on random data."""
    source = torch.rand(meter.copy_bytes // 4, device=meter.device)
    target = torch.empty_like(source)
    side = meter.matmul_side
    left, right = torch.randn(2, side, side, dtype=dtype, device=meter.device)
    return {
        "copy_bytes_per_second": 2 * meter.copy_bytes / meter.time(lambda: target.copy_(source))["seconds"],
        "matmul_flops": 2 * side**3 / meter.time(lambda: left @ right)["seconds"],
        "matmul_dtype": str(dtype).removeprefix("torch."),
    }
