"""The ops' and blocks' launches, bytes and programs, held to their targets. Nothing here is compiled."""

import copy
from collections.abc import Iterator

import torch

from fusedops.cases import ATTENTION, LAYOUTS, OPS, Setting, as_tuple
from kernels_bench import cases, plain
from kernels_bench.audit import workloads
from kernels_bench.audit.offline import Launch, recording
from kernels_bench.audit.table import Table
from kernels_bench.audit.traffic import Traffic, count, fused_sdpa, tensor_bytes
from kernels_bench.cases import BATCH

HEADLINE_MAP = (BATCH, *cases.CMEE_PAPER_MAPS[0])
HEADLINE_ATTENTION = (BATCH, *cases.CMEE_PAPER_ATTENTION[0])

# The most launches, passes and kept maps that each op may take.
OP_TARGETS = {
    "hybrid_pool_diff_conv": (4, 10, 0.5),
    "dynamic_dilated_conv": (5, 8, 2 * 25 / (80 * 80)),  # The 5x5 kernels, in float32.
    "gated_exchange": (3, 11, 0),
    "batch_norm_act": (6, 8.1, 4 / (BATCH * 80 * 80)),  # Each channel's mean and variance, in float32.
}

# The largest share of its plain form's bytes that a fusion may move, and keep.
FUSION_TARGETS = (0.6, 0.7)

H100_MULTIPROCESSORS = 132


def ops_table() -> Table:
    table = Table(
        "Ops: forward + backward, bfloat16, batch 16. A pass is one map's bytes. Plain PyTorch is in brackets.",
        ("op", "case", "launches", "passes", "floor", "MiB moved", "MiB kept"),
    )
    for name in cases.PLAIN:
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
    ours, theirs = (count(form, op.inputs(setting)) for form in (op.call, cases.PLAIN[name]))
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
    op = OPS[f"{ATTENTION} (gated)"]
    ours, longer = (count(op.call, op.inputs(setting)) for setting in (short, long))
    passes, moved, kept = ours.moved / short.map_bytes, ours.moved / 2**20, ours.kept / 2**20
    table.rows.append(
        (ATTENTION, "with gates and residuals", ours.launches, f"{passes:.2f}", "", f"{moved:.0f}", f"{kept:.1f}")
    )
    table.require(ours.launches <= 8, f"{ATTENTION}: {ours.launches} launches, more than 8")
    table.require(longer.moved <= 4 * ours.moved, f"{ATTENTION}: its bytes grow faster than its tokens")
    allowed = 2 * (short.map_bytes + 4 * batch * heads * tokens)
    table.require(ours.kept <= allowed, f"{ATTENTION} keeps more than its ungated outputs and row statistics")


def blocks_table() -> Table:
    table = Table(
        "Blocks: forward + backward, bfloat16, 16x256x80x80, in maps. In brackets, the plain form with SDPA.",
        ("block", "layout", "launches", "moved", "share", "kept", "share", "targets"),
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
                    _judge_fusion(table, name, layout, moved, kept) if name in cases.FUSIONS else "",
                )
            )
    return table


def _judge_fusion(table: Table, name: str, layout: str, moved: float, kept: float) -> str:
    missed = []
    for what, share, most in zip(("moves", "keeps"), (moved, kept), FUSION_TARGETS):
        failure = f"{name}, {layout}: {what} {share:.1%} of the plain form's bytes, more than {most:.1%}"
        table.require(share <= most, failure)
        missed += [f"{what} over {most:.0%}"] * (share > most)
    return f"**missed**: {', '.join(missed)}" if missed else "met"


def _detector_fusions() -> Iterator[tuple[str, tuple[int, ...], torch.nn.Module]]:
    """Each fusion, and the shape of the maps that its detector hands it."""
    for name, size in workloads.DETECTORS.items():
        model = workloads.detector(name)
        shapes: dict[torch.nn.Module, torch.Size] = {}
        hooks = [
            fusion.register_forward_pre_hook(lambda fusion, maps, seen=shapes: seen.update({fusion: maps[0].shape}))
            for fusion in model.fusions.values()
        ]
        with recording(workloads.TARGET_CARD), torch.no_grad():
            model.features(torch.empty(BATCH, len(model.config.channels), *size, device="meta"))
        for hook in hooks:
            hook.remove()
        yield from ((name, tuple(shape), fusion) for fusion, shape in shapes.items())


def _reads_a_map(call: Launch, setting: Setting) -> bool:
    """The others are second passes over partial sums, which are too small to fill a card."""
    return any(x.dtype == setting.dtype and tensor_bytes([x]) >= setting.map_bytes / 16 for x in call.tensors)


def programs_table() -> Table:
    table = Table(
        f"Programs: each fusion's smallest grid at batch 16. An H100 has {H100_MULTIPROCESSORS} multiprocessors.",
        ("model", "map", *(f"{layout}: fewest" for layout in LAYOUTS)),
    )
    for model, shape, fusion in _detector_fusions():
        cells = []
        for layout, memory_format in LAYOUTS.items():
            setting = Setting(shape, layout=layout)
            block = copy.deepcopy(fusion).train().to(setting.dtype, memory_format=memory_format)  # type: ignore[call-overload]
            maps = (setting.map(), setting.map())
            with recording(workloads.TARGET_CARD) as launches:
                workloads.backward(as_tuple(block(*maps)), [*maps, *block.parameters()])
            least = min((call for call in launches if _reads_a_map(call, setting)), key=lambda call: call.programs)
            cells.append(f"{least.programs} ({least.name})")
            table.require(
                least.programs >= H100_MULTIPROCESSORS,
                f"{least.name}: only {least.programs} programs at {shape}, {layout}",
            )
        table.rows.append((model, "x".join(map(str, shape[1:])), *cells))
    return table
