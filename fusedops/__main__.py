"""Print the versions, the device and each op's backend, then check the ops against PyTorch."""

import argparse
import platform
import sys
import traceback

import torch

import fusedops
from fusedops import selfcheck
from fusedops.cases import DTYPES, OP_NAMES
from fusedops.runtime import configs, hardware


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedops", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    arguments = parser.parse_args()
    try:
        device = torch.empty(0, device=arguments.device).device
        backend, reason = selfcheck.backend_taken(device)
        torch_ahead = configs.sizes_with_torch_ahead(device)
    except (RuntimeError, AssertionError, ValueError) as refusal:
        parser.error(str(refusal))
    unable = hardware.why_kernels_cannot_run(device)
    if backend == "triton" and unable:
        parser.error(f"the triton backend can't run: {unable}")

    python, triton = platform.python_version(), hardware.triton_version() or "not installed"
    print(f"fusedops {fusedops.__version__}, Python {python}, torch {torch.__version__}, triton {triton}")
    card = f" ({torch.cuda.get_device_name(device)}, {hardware.architecture(device)})" if device.type == "cuda" else ""
    print(f"device: {device}{card}\nbackend: {fusedops.get_backend()}")
    for op in OP_NAMES:
        slower = [size for size in sorted(torch_ahead) if size.startswith(f"{op}/")]
        if slower and backend == "triton" and fusedops.get_backend() == "auto":
            print(f"  {op}: triton, but torch where it was measured faster: {', '.join(slower)}")
        else:
            print(f"  {op}: {backend}" + (f", since {reason}" if reason else ""))

    if not unable and hardware.is_interpreting() and fusedops.get_backend() != "torch":
        backend, checked = "triton", "the kernels, in Triton's interpreter,"
    else:
        checked = "the kernels" if backend == "triton" else "the PyTorch forms"
    print(f"Checking {checked} against PyTorch in float64:")
    failed = 0
    try:
        for result in selfcheck.check(device, backend, [DTYPES[name] for name in arguments.dtype]):
            print(f"  {'ok      ' if result.passed else 'MISMATCH'} {result}", flush=True)
            failed += not result.passed
    except Exception:  # Triton's errors have no common base.
        traceback.print_exc()
        print(f"An op failed to run. {selfcheck.REMEDY}")
        return 1
    print(f"{failed} mismatches. {selfcheck.REMEDY}" if failed else "All match.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
