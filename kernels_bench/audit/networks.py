"""Whole detectors, as `fusedet` builds them, counted on the meta device."""

from typing import Any

import torch

import fusedet
from kernels_bench import plain
from kernels_bench.audit.table import Table
from kernels_bench.audit.traffic import Traffic, count, fused_sdpa
from kernels_bench.cases import BATCH, Setting

# Each model's input, and the most GB that it may move and GiB that it may keep. The GB only guard today's counts.
NETWORKS = {"cmee-n": ((512, 640), 14.9, 1.8), "cmee-paper": ((640, 640), 95.5, 12)}


def _count(model: Any, size: tuple[int, int]) -> Traffic:
    pixels = Setting((BATCH, len(model.config.channels), *size), layout="channels_last").map().detach()
    return count(lambda: model.features(pixels), (), model.parameters())


def networks_table() -> Table:
    table = Table(
        "Networks: forward + backward, bfloat16, batch 16, channels-last. In brackets, the plain form with SDPA.",
        ("model", "input", "launches", "GB moved", "share", "GiB kept", "share"),
    )
    for name, (size, most_moved, most_kept) in NETWORKS.items():
        with torch.device("meta"):
            model: Any = fusedet.create_model(name, 3)
        model.to(torch.bfloat16, memory_format=torch.channels_last)
        ours = _count(model, size)
        theirs = _count(plain.make_plain(model, fused_sdpa), size)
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
            )
        )
        table.require(moved <= most_moved, f"{name} moves {moved:.2f} GB, more than {most_moved}")
        table.require(kept <= most_kept, f"{name} keeps {kept:.2f} GiB, more than {most_kept}")
    return table
