"""One bar chart for each result file."""

from pathlib import Path

from matplotlib.figure import Figure

from kernels_bench.timing import tables
from kernels_bench.timing.contest import seconds
from kernels_bench.timing.results import Document
from kernels_bench.timing.variants import VARIANTS


def plot(document: Document, path: Path) -> None:
    """Each baseline's time over ours, as called from Python. Bars to the right of 1 are slower than ours."""
    bars, groups, position = [], {}, 0.0
    for name, variants in tables.by_case(document).items():
        own, first = tables.ours(variants), position
        for variant, row in variants.items():
            if row is not own and (time := seconds(row)) and (own_time := seconds(own)):
                bars.append((position, variant, time / own_time))
                position += 1
        if position > first:
            groups[(first + position - 1) / 2] = name.replace(", ", "\n", 1)
            position += 1

    figure = Figure(figsize=(9, 1.4 + 0.2 * position), layout="constrained")
    axes = figure.subplots()
    for colour, variant in enumerate(name for name in VARIANTS if any(bar[1] == name for bar in bars)):
        places, _, ratios = zip(*(bar for bar in bars if bar[1] == variant))
        drawn = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=f"C{colour}", label=variant)
        axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
    ratios = (1, *(bar[2] for bar in bars))
    low, high = min(ratios) / 1.4, max(ratios) * 1.4
    ticks = [2.0**power for power in range(-10, 11) if low <= 2.0**power <= high]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(list(groups), list(groups.values()), fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    form = "our PyTorch form, on one thread" if document["device"] == "cpu" else "our kernels"
    axes.set(xlim=(low, high), ylim=(position, -1), title=document["hardware"], xlabel=f"time over that of {form}")
    if bars:
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
