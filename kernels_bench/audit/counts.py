"""The ops' and blocks' launches, bytes and programs, held to their targets. Nothing here is compiled."""

from collections.abc import Iterator

import torch

from kernels_bench import cases, plain
from kernels_bench.audit.table import Table
from kernels_bench.audit.traffic import Traffic, count, fused_sdpa
from kernels_bench.cases import BATCH, LAYOUTS, OPS, Setting

HEADLINE_MAP = (BATCH, *cases.CMEE_PAPER_MAPS[0])
HEADLINE_ATTENTION = (BATCH, *cases.CMEE_PAPER_ATTENTION[0])
ATTENTION = "bidirectional_cross_attention"

# The most launches, passes and kept maps that each op may take.
OP_TARGETS = {
    "hybrid_pool_diff_conv": (4, 10, 0.5),
    "dynamic_dilated_conv": (5, 8, 2 * 25 / (80 * 80)),  # The 5x5 kernels, in float32.
    "gated_exchange": (3, 11, 0),
    "batch_norm_act": (6, 8.1, 4 / (BATCH * 80 * 80)),  # Each channel's mean and variance, in float32.
}

# The largest share of its plain form's bytes that a fusion may move, and keep.
FUSION_TARGETS = {"cmee": (0.6, 0.7), "mage-bite": (0.6, 0.7)}

H100_MULTIPROCESSORS = 132

# Second passes over partial sums, which are too small to fill a card.
FINISHING_KERNELS = ("sum_partials", "mean_max_finish", "batch_norm_finish")


def ops_table() -> Table:
    table = Table(
        "Ops: forward + backward, bfloat16, batch 16. A pass is one map's bytes. Plain PyTorch is in brackets.",
        ("op", "case", "launches", "passes", "floor", "MiB moved", "MiB kept"),
    )
    for name in OPS:
        if name == ATTENTION:
            continue
        for layout in LAYOUTS:
            setting = Setting(HEADLINE_MAP, layout=layout)
            ours = _add_op(table, name, f"256x80x80 {layout}", setting)
            if name in OP_TARGETS:
                found = (ours.launches, ours.moved / setting.map_bytes, ours.kept / setting.map_bytes)
                for what, value, most in zip(("launches", "passes", "kept maps"), found, OP_TARGETS[name]):
                    table.require(value <= most, f"{name}, {layout}: {value:g} {what}, more than {most:g}")
    _add_op(table, ATTENTION, "6400 tokens, 8 heads of 8", Setting(HEADLINE_ATTENTION))
    _check_gated_attention(table)
    return table


def _add_op(table: Table, name: str, label: str, setting: Setting) -> Traffic:
    op = OPS[name]
    ours, theirs = (count(form, op.inputs(setting)) for form in (op.ours, op.plain))
    table.rows.append(
        (
            name,
            label,
            f"{ours.launches} ({theirs.launches})",
            f"{ours.moved / setting.map_bytes:.2f} ({theirs.moved / setting.map_bytes:.0f})",
            op.floor,
            f"{ours.moved / 2**20:.0f} ({theirs.moved / 2**20:.0f})",
            f"{ours.kept / 2**20:.1f} ({theirs.kept / 2**20:.1f})",
        )
    )
    return ours


def _check_gated_attention(table: Table) -> None:
    batch, tokens, heads, width = HEADLINE_ATTENTION
    short, long = (Setting((batch, n, heads, width)) for n in (tokens, 4 * tokens))
    ours, longer = (count(cases.gated_attention, cases.gated_attention_inputs(setting)) for setting in (short, long))
    passes, moved, kept = ours.moved / short.map_bytes, ours.moved / 2**20, ours.kept / 2**20
    table.rows.append(
        (ATTENTION, "with gates and residuals", ours.launches, f"{passes:.2f}", "", f"{moved:.0f}", f"{kept:.1f}")
    )
    table.require(ours.launches <= 4, f"{ATTENTION}: {ours.launches} launches, more than 4")
    table.require(longer.moved <= 4 * ours.moved, f"{ATTENTION}: its bytes grow faster than its tokens")
    allowed = 2 * (short.map_bytes + 4 * batch * heads * tokens)
    table.require(ours.kept <= allowed, f"{ATTENTION} keeps more than its ungated outputs and row statistics")


def blocks_table() -> Table:
    table = Table(
        "Blocks: forward + backward, bfloat16, 16x256x80x80, in maps. In brackets, the plain form with SDPA.",
        ("block", "layout", "launches", "moved", "share", "kept", "share"),
    )
    for name in cases.BLOCKS:
        for layout in LAYOUTS:
            setting = Setting(HEADLINE_MAP, layout=layout)
            block, maps = cases.build_block(name, setting)
            ours = count(block, maps, block.parameters())
            theirs = count(plain.make_plain(block, fused_sdpa), maps, block.parameters())
            moved, kept, unit = ours.moved / theirs.moved, ours.kept / theirs.kept, setting.map_bytes
            table.rows.append(
                (
                    name,
                    layout,
                    f"{ours.launches} ({theirs.launches})",
                    f"{ours.moved / unit:.0f} ({theirs.moved / unit:.0f})",
                    f"{moved:.1%}",
                    f"{ours.kept / unit:.1f} ({theirs.kept / unit:.1f})",
                    f"{kept:.1%}",
                )
            )
            for what, share, most in zip(("moves", "keeps"), (moved, kept), FUSION_TARGETS.get(name, ())):
                table.require(
                    share <= most,
                    f"{name}, {layout}: {what} {share:.1%} of the plain form's bytes, more than {most:.0%}",
                )
    return table


def _detector_blocks() -> Iterator[tuple[str, tuple[int, int, int], torch.nn.Module]]:
    for model, maps, attention, fusion in (
        ("cmee-n", cases.CMEE_N_MAPS, cases.CMEE_N_ATTENTION, cases.CmeeFusion),
        ("cmee-paper", cases.CMEE_PAPER_MAPS, cases.CMEE_PAPER_ATTENTION, cases.CmeeFusion),
        ("trimodal-b1", cases.TRIMODAL_B1_MAPS, cases.TRIMODAL_B1_ATTENTION, cases.MageBiteFusion),
    ):
        for shape, (_, heads, _) in zip(maps, attention):
            yield model, shape, fusion(shape[0], heads).to("meta", torch.bfloat16)


def programs_table() -> Table:
    table = Table(
        f"Programs: each fusion's smallest grid at batch 16. An H100 has {H100_MULTIPROCESSORS} multiprocessors.",
        ("model", "map", *(f"{layout}: fewest" for layout in LAYOUTS)),
    )
    for model, shape, block in _detector_blocks():
        cells = []
        for layout in LAYOUTS:
            setting = Setting((BATCH, *shape), layout=layout)
            launches = count(block, (setting.map(), setting.map()), block.parameters()).kernels
            least = min(
                (call for call in launches if call.name not in FINISHING_KERNELS), key=lambda call: call.programs
            )
            cells.append(f"{least.programs} ({least.name})")
            table.require(
                least.programs >= H100_MULTIPROCESSORS,
                f"{least.name}: only {least.programs} programs at {shape}, {layout}",
            )
        table.rows.append((model, "x".join(map(str, shape)), *cells))
    return table
