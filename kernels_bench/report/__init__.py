"""Turn result files into the plots and tables of docs/performance.md."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from kernels_bench.report import targets
from kernels_bench.timing import machine, results, tables
from kernels_bench.timing.errors import Refusal
from kernels_bench.timing.results import Document

RESULTS = Path(__file__).parents[1] / "results"
# What `all` tunes is kept beside its results, under this name.
TUNING_TABLE = "tuning.json"
PAGE = machine.CHECKOUT / "docs" / "performance.md"
START, END = "<!-- Written by `python -m kernels_bench report`. -->", "<!-- End of the report. -->"
UNMEASURED = (
    "**GPU times are unmeasured:** no figure on this page is the time of a Triton kernel, and no "
    "[target on an H100](../kernels_bench/report/targets.py) has been judged."
)

SECTIONS = {
    "ops": ("Ops", tables.contest),
    "blocks": ("Blocks", tables.contest),
    "train": ("Detectors", tables.contest),
    "launch": ("The Python cost of a call", tables.launch_costs),
    "tune": ("Tuning", tables.tuning),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "result files, or folders of them (default: kernels_bench/results)"
    parser.add_argument("sources", nargs="*", type=Path, default=[RESULTS], help=sources)
    parser.add_argument("--page", type=Path, default=PAGE, help="only the report within it is replaced")


def run(arguments: argparse.Namespace) -> int:
    try:
        from kernels_bench.report.plots import plot
    except ImportError as error:
        raise Refusal(f'report needs matplotlib: pip install "fusedops[detect]" ({error})') from error
    page = arguments.page
    before, after = surroundings(page)
    documents = newest(arguments.sources)
    for path, document in documents.items():
        if has_plot(document):
            plot(document, page.parent / plot_path(page, path, document))
    results.write_text(page, f"{before}{START}\n\n{render(documents, page)}\n\n{END}{after}")
    print(f"Wrote {page} from {len(documents)} result files")
    return 0


def surroundings(page: Path) -> tuple[str, str]:
    """The page's own text. A page without a report gets one at its end."""
    text = page.read_text(encoding="utf-8") if page.exists() else "# Performance\n"
    before, started, rest = text.partition(START)
    if started and END not in rest:
        raise Refusal(f"{page} has the start of a report, but not the line {END}")
    return (before, rest.partition(END)[2]) if started else (f"{text}\n", "\n")


def newest(sources: Sequence[Path]) -> dict[Path, Document]:
    """For each hardware and file name, the latest run. GPUs come first."""
    if missing := [source for source in sources if not source.exists()]:
        raise Refusal(f"{missing[0]} does not exist")
    paths = {
        path.resolve() for source in sources for path in ([source] if source.is_file() else source.rglob("*.json"))
    }
    runs = sorted(
        ((path, results.read(path)) for path in paths if path.name != TUNING_TABLE),
        key=lambda run: (run[1]["date"], run[0]),
    )
    latest = {(document["hardware"], path.name): (path, document) for path, document in runs if document["rows"]}
    if not latest:
        raise Refusal(f"no results in {', '.join(map(str, sources))}")

    def order(run: tuple[Path, Document]) -> tuple[bool, str, int, str]:
        path, document = run
        return document["device"] == "cpu", document["hardware"], list(SECTIONS).index(document["command"]), path.stem

    return dict(sorted(latest.values(), key=order))


def has_plot(document: Document) -> bool:
    return SECTIONS[document["command"]][1] is tables.contest and bool(tables.rows_of(document))


def plot_path(page: Path, path: Path, document: Document) -> str:
    return f"{page.stem}/{machine.slug(document['hardware'])}-{machine.slug(path.stem)}.png"


def render(documents: dict[Path, Document], page: Path) -> str:
    cards = sorted({document["hardware"] for document in documents.values() if document["device"] == "cuda"})
    blocks = [UNMEASURED]
    if cards:
        timed = f"The kernels have been timed on: {', '.join(cards)}."
        blocks = ["## Targets on an H100", timed, targets.table(list(documents.values()))]
    for path, document in documents.items():
        where = f"## On {document['hardware']}" + (" (CPU: the PyTorch forms)" if document["device"] == "cpu" else "")
        heading, table = SECTIONS[document["command"]]
        link = Path(os.path.relpath(path, page.resolve().parent)).as_posix()
        blocks += [] if where in blocks else [where]
        blocks.append(f"### {heading}" + ("" if path.stem == document["command"] else f": {path.stem}"))
        blocks.append(f"[{path.name}]({link}): `{document['invocation']}`. {tables.provenance(document)}")
        if has_plot(document):
            blocks.append(f"![Each variant's time over ours]({plot_path(page, path, document)})")
        blocks.append(table(document))
    return "\n\n".join(blocks)
