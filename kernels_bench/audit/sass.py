"""What a compiled kernel's code says about it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton


@dataclass(frozen=True)
class Code:
    registers: int
    spilled: int
    """Bytes a thread."""
    shared: int
    widest_load: int
    """Bytes a thread, from global memory."""
    tensor_cores: bool
    serialised: bool = False
    """ptxas made Hopper's matrix instructions wait for each other, which Triton doesn't report."""


def read(compiled: Any) -> Code:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)


def main_loop(compiled: Any) -> list[str]:
    """The SASS opcodes of the longest innermost loop, or of the whole kernel if it has no loop.

    Where attention has a loop with packed exponentials beside the online one, it is that loop.
    """
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", cuobjdump(compiled, "-sass"))
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines if opcode != "NOP"]
    loops = []
    for address, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)", operands) if opcode.startswith("BRA") else None
        if target and int(target[1], 16) < address:
            loops.append((int(target[1], 16), address))
    innermost = [(a, b) for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
    bodies = [[opcode for at, opcode, _ in code if a <= at <= b] for a, b in innermost or [(0, code[-1][0])]]
    packed = [body for body in bodies if any(re.match(r"HFMA2.*BF16", opcode) for opcode in body)]
    return max(packed or bodies, key=len)


def cuobjdump(compiled: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _read_nvidia(compiled: Any) -> Code:
    """Loads and matrix instructions are read from the PTX: disassembling takes as long as compiling."""
    usage, ptx = cuobjdump(compiled, "-res-usage"), compiled.asm["ptx"]
    loads = [int(count or 1) * int(bits) // 8 for count, bits in re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", ptx)]
    copies = [int(size, 16) for size in re.findall(r"cp\.async\.c[ag][^\]]*\][^\]]*\], (0x[0-9a-f]+)", ptx)]
    return Code(
        registers=_number(r"REG:(\d+)", usage),
        spilled=_number(r"STACK:(\d+)", usage),
        shared=compiled.metadata.shared,
        widest_load=max(loads + copies),
        tensor_cores=re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx) is not None,
        serialised="wgmma" in ptx and _waits_for_each_product(cuobjdump(compiled, "-sass"), ptx),
    )


def _waits_for_each_product(code: str, ptx: str) -> bool:
    return code.count("WARPGROUP.DEPBAR") >= code.count("HGMMA") > ptx.count("wgmma.wait_group")


def _read_amd(compiled: Any) -> Code:
    text = compiled.asm["amdgcn"]
    widths = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4}
    return Code(
        registers=_number(r"\.vgpr_count:\s+(\d+)", text),
        spilled=_number(r"\.private_segment_fixed_size:\s+(\d+)", text),
        shared=compiled.metadata.shared,
        widest_load=max(widths.get(kind, 2) for kind in re.findall(r"(?:global|buffer)_load_(\w+)", text)),
        tensor_cores="v_mfma" in text,
    )
