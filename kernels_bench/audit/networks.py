"""Whole detectors, as `fusedet` builds them, counted on the meta device."""

from typing import Any

import torch

import fusedet
import fusedops
from fusedet.nets.folding import folded
from fusedops.cases import Setting
from kernels_bench import plain
from kernels_bench.audit.table import Table
from kernels_bench.audit.traffic import Traffic, count, fused_sdpa
from kernels_bench.cases import BATCH

# Each model's input, and the most GB that it may move and GiB that it may keep. The last only guards today's counts.
NETWORKS = {
    "cmee-n": ((512, 640), 14.5, 1.8),
    "cmee-paper": ((640, 640), 95, 12),
    "trimodal-b1": ((320, 416), 21.5, 2.6),
}


def _count(model: Any, size: tuple[int, int], backend: str = "triton") -> Traffic:
    pixels = Setting((BATCH, len(model.config.channels), *size), layout="channels_last").map().detach()
    features = fusedops.use_backend(backend)(model.features)
    return count(lambda: features(pixels), (), (model if model.one_stage else model.backbone).parameters())


def networks_table() -> Table:
    table = Table(
        "Networks: forward + backward, bfloat16, batch 16, channels-last. In brackets, the plain form with SDPA.",
        ("model", "input", "launches", "GB moved", "share", "GiB kept", "share", "inference: GB", "folded"),
    )
    for name, (size, most_moved, most_kept) in NETWORKS.items():
        with torch.device("meta"):
            model: Any = fusedet.create_model(name, 3)
        model.to(torch.bfloat16, memory_format=torch.channels_last)
        ours = _count(model, size)
        with torch.no_grad():
            unfolded, short = (_count(form, size).moved / 1e9 for form in (model.eval(), folded(model)))
        theirs = _count(plain.make_plain(model.train(), fused_sdpa), size, "torch")
        moved, kept = ours.moved / 1e9, ours.kept / 2**30
        table.rows.append(
            (
                name,
                "x".join(map(str, size)),
                f"{ours.launches} ({theirs.launches})",
                f"{moved:.1f} ({theirs.moved / 1e9:.1f})",
                f"{ours.moved / theirs.moved:.1%}",
                f"{kept:.2f} ({theirs.kept / 2**30:.2f})",
                f"{ours.kept / theirs.kept:.1%}",
                f"{unfolded:.2f}",
                f"{short:.2f}",
            )
        )
        table.require(moved <= most_moved, f"{name} moves {moved:.2f} GB, more than {most_moved}")
        table.require(kept <= most_kept, f"{name} keeps {kept:.2f} GiB, more than {most_kept}")
        table.require(short <= unfolded, f"{name} moves {short:.2f} GB folded, more than {unfolded:.2f} unfolded")
    return table
