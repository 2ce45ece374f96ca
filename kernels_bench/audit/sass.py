"""What a compiled kernel's machine code says about it."""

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
    main_loop: list[str]
    """The opcodes of the longest innermost loop, or of the whole kernel if it has no loop. NVIDIA only."""


def read(compiled: Any) -> Code:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _read_nvidia(compiled: Any) -> Code:
    text = disassemble(compiled.asm["cubin"])
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", text)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines if opcode != "NOP"]
    opcodes = [opcode for _, opcode, _ in code]
    return Code(
        registers=_number(r"REG:(\d+)", text),
        spilled=_number(r"STACK:(\d+)", text),
        shared=compiled.metadata.shared,
        widest_load=max(
            _load_bytes(opcode) for opcode in opcodes if opcode.startswith("LDG") and opcode != "LDGDEPBAR"
        ),
        tensor_cores=any("MMA" in opcode and not opcode.startswith("HFMA") for opcode in opcodes),
        main_loop=_main_loop(code),
    )


def _load_bytes(opcode: str) -> int:
    widths = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1}
    return next((widths[part] for part in opcode.split(".") if part in widths), 4)


def _main_loop(code: list[tuple[int, str, str]]) -> list[str]:
    loops = []
    for address, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)", operands) if opcode.startswith("BRA") else None
        if target and int(target[1], 16) < address:
            loops.append((int(target[1], 16), address))
    innermost = [(a, b) for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
    start, end = max(innermost, key=lambda loop: loop[1] - loop[0], default=(0, code[-1][0]))
    return [opcode for address, opcode, _ in code if start <= address <= end]


def _read_amd(compiled: Any) -> Code:
    text = compiled.asm["amdgcn"]
    widths = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4}
    return Code(
        registers=_number(r"\.vgpr_count:\s+(\d+)", text),
        spilled=_number(r"\.private_segment_fixed_size:\s+(\d+)", text),
        shared=compiled.metadata.shared,
        widest_load=max(widths.get(kind, 2) for kind in re.findall(r"(?:global|buffer)_load_(\w+)", text)),
        tensor_cores="v_mfma" in text,
        main_loop=[],
    )
