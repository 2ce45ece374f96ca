"""The speed targets on an H100, each shown as met, missed or unmeasured."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernels_bench import cases
from kernels_bench.markdown import markdown
from kernels_bench.timing import ops, tables, train
from kernels_bench.timing.contest import seconds
from kernels_bench.timing.results import Document, Row

Variants = dict[str, Row]
# A figure from one case's rows, which were measured side by side, as called from "python" or replayed as a "graph".
Figure = Callable[[Variants, Document, str], float | None]

EAGER_OR_COMPILED = ("plain", "plain-compiled")
SDPA_BACKENDS = ("sdpa-flash", "sdpa-efficient", "sdpa-cudnn", "sdpa-math")
# A baseline that ended so is out of the race. One that failed otherwise, or never ran, might have been the best.
CANNOT_RUN = ("unsupported", "out of memory")


class Target(NamedTuple):
    name: str
    shape: Sequence[int]
    layout: str
    what: str
    figure: Figure
    least: float
    form: str = "{:.2f}x"

    @property
    def is_training(self) -> bool:
        return self.name.endswith("training")


def speedup_over(baselines: Sequence[str]) -> Figure:
    def figure(variants: Variants, document: Document, mode: str) -> float | None:
        out = [name for name, row in variants.items() if row["status"] in CANNOT_RUN and not seconds(row, mode)]
        times = [seconds(variants.get(name), mode) for name in baselines if name not in out]
        own = seconds(variants.get("triton"), mode)
        return min(filter(None, times)) / own if own and times and all(times) else None

    return figure


def copy_share(variants: Variants, document: Document, mode: str) -> float | None:
    time = seconds(variants.get("triton"), mode)
    return tables.copy_share(variants["triton"], time, document) if time else None


def memory_saving(variants: Variants, document: Document, mode: str) -> float | None:
    own, plain = (tables.peak_bytes(variants.get(name)) for name in ("triton", "plain"))
    return plain / own if own and plain and mode == "python" else None


def targets() -> Iterator[Target]:
    shape = cases.CMEE_PAPER_MAPS[0]
    for name, speedup, share in (
        ("hybrid_pool_diff_conv", 2, 0.7),
        (ops.DYNAMIC_CONV, 4, 0),
        ("gated_exchange", 1.2, 0.85),
    ):
        for layout in cases.LAYOUTS:
            what = "speed over the better of eager and compiled"
            yield Target(name, shape, layout, what, speedup_over(EAGER_OR_COMPILED), speedup)
            if share:
                yield Target(name, shape, layout, "share of copy bandwidth", copy_share, share, "{:.0%}")
    for shape, speedup in zip(ops.DEFAULT_ATTENTION["cuda"], (2, 1.5, 1.5, 1), strict=True):
        what = "speed over the best SDPA backend"
        yield Target(ops.ATTENTION, shape, "contiguous", what, speedup_over(SDPA_BACKENDS), speedup)
    for model in train.DEFAULT_MODELS["cuda"]:
        case = (f"{model} training", train.FRAMES[model.split("-")[0]], "channels_last")
        yield Target(*case, "speed over the plain equations", speedup_over(["plain"]), 2)
        yield Target(*case, "plain's peak memory over ours", memory_saving, 2)


def _runs(target: Target, documents: Sequence[Document]) -> list[tuple[int, Variants, Document]]:
    """The runs of the target's case on an H100: the largest batch first, then the newest."""
    found = []
    for document in sorted(documents, key=lambda document: document["date"], reverse=True):
        if "H100" in document["hardware"] and document["command"] in ("ops", "train"):
            for variants in tables.by_case(document).values():
                row = next(iter(variants.values()))
                batch, *shape = row["shape"]
                wanted = (target.name, list(target.shape), target.layout, "bfloat16")
                fits = batch == cases.BATCH or (target.is_training and batch < cases.BATCH)
                if fits and (row["name"], shape, row["layout"], row["dtype"]) == wanted:
                    found.append((batch, variants, document))
    return sorted(found, key=lambda run: -run[0])


def _outcome(target: Target, documents: Sequence[Document]) -> list[str]:
    """A time is judged by its graph, which leaves out the host's speed. A baseline's step may have none."""
    for batch, variants, document in _runs(target, documents):
        graph, python = (target.figure(variants, document, mode) for mode in ("graph", "python"))
        if (judged := python if target.is_training and graph is None else graph) is not None:
            status = "met" if judged >= target.least else "missed"
            figures = ["" if figure is None else target.form.format(figure) for figure in (graph, python)]
            return [*figures, status if batch == cases.BATCH else f"{status} at batch {batch}"]
    return ["", "", "unmeasured"]


def table(documents: Sequence[Document]) -> str:
    lines = []
    for target in targets():
        layout = ", channels-last" if target.layout == "channels_last" else ""
        case = f"{target.name}, {'x'.join(map(str, target.shape))}{layout}"
        lines.append([case, target.what, target.form.format(target.least), *_outcome(target, documents)])
    header = [f"case (bfloat16, batch {cases.BATCH})", "forward + backward", "target", "graph", "from Python", "status"]
    return markdown(header, lines)
