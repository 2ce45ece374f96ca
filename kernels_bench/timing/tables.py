"""Results as tables."""

from collections.abc import Sequence

from kernels_bench.markdown import markdown
from kernels_bench.timing.contest import seconds
from kernels_bench.timing.results import Document, Row

MODES = {"python": "", "graph": ", graph"}


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def provenance(document: Document) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    code = f"commit {document['commit']}" if document["commit"] else f"source digest {document['source']}"
    where = document["cpu"] if document["device"] == "cpu" else document["hardware"]
    text = f"{where}; {versions}; {code}; {document['date'][:10]}. Method: {document['method']}."
    if limits := document.get("ceilings"):
        copy, matmul = figure(limits["copy_bytes_per_second"] / 1e9), figure(limits["matmul_flops"] / 1e12)
        text += f" Ceilings in this run: copy {copy} GB/s, {limits['matmul_dtype']} matmul {matmul} TFLOP/s."
    return text


def title(row: Row) -> str:
    layout = ", channels-last" if row["layout"] == "channels_last" else ""
    return f"{row['name']}, {'x'.join(map(str, row['shape']))}, {row['dtype']}{layout}"


def rows_of(document: Document, kind: str | None = None) -> list[Row]:
    """By default, those of the cases."""
    return [row for row in document["rows"] if row.get("kind") == kind]


def by_case(document: Document) -> dict[str, dict[str, Row]]:
    cases: dict[str, dict[str, Row]] = {}
    for row in rows_of(document):
        cases.setdefault(title(row), {})[row["variant"]] = row
    return cases


def ours(variants: dict[str, Row]) -> Row | None:
    return variants.get("triton") or variants.get("torch")


def peak_bytes(row: Row | None) -> int | None:
    return row["steps"][row["main_step"]].get("peak_bytes") if row and seconds(row) else None


def copy_share(row: Row, time: float, document: Document) -> float:
    """The bytes that the op can't avoid moving, over its time, as a share of the copy's rate."""
    return row["work"][1] / time / document["ceilings"]["copy_bytes_per_second"]


def _rate(row: Row, document: Document) -> str:
    time = seconds(row, "graph") or seconds(row)
    if not time or not row["work"]:
        return ""
    unit, count = row["work"]
    if unit == "bytes":
        return f"{copy_share(row, time, document):.0%} of copy"
    return f"{figure(count / time / 1e9)} G scores/s" if unit == "scores" else f"{figure(count / time)} images/s"


def _time(row: Row, step: str, mode: str, unit: float) -> str:
    timing = row["steps"].get(step, {}).get(mode)
    return figure(timing["seconds"] / unit) if timing and row["status"] != "wrong" else ""


def _spread(row: Row) -> str:
    if not (median := seconds(row)):
        return ""
    low, high = row["steps"][row["main_step"]]["python"]["quartiles"]
    return f"{(high - low) / median:.0%}"


def _step_names(rows: Sequence[Row]) -> dict[str, str]:
    return {step: step.replace("_", " + ") for row in rows for step in row["steps"]}


def contest(document: Document) -> str:
    kinds = {None: _cases, "command": _commands, "decoding": _decoding}
    return "\n\n".join(table(document) for kind, table in kinds.items() if rows_of(document, kind)) or markdown([], [])


def _commands(document: Document) -> str:
    phases = ("waiting", "stepping", "scoring", "saving")
    header = ["command", "images", "wall clock, s", *phases, "other", "images/s", "in the last epoch", "step", "status"]
    lines = []
    for row in rows_of(document, "command"):
        cells = [""] * (len(header) - 2)
        if row["status"] == "ok":
            total, parts = row["seconds"]["total"], [row["seconds"][phase] for phase in phases]
            cells = [str(row["images"]), *map(figure, (total, *parts, total - sum(parts), row["images"] / total))]
            trained = "last_epoch" in row
            cells.append(figure(row["last_epoch"]["images_per_second"]) if trained else "")
            cells.append(("captured" if row["captured"] else "eager") if trained else "")
        lines.append([row["name"], *cells, _status(row)])
    return markdown(header, lines)


def _decoding(document: Document) -> str:
    [row] = rows_of(document, "decoding")
    if row["status"] != "ok":
        return f"Decoding: {row['status']}."
    ours, pillow, ratio = (figure(x) for x in (row["ours"] * 1e3, row["pillow"] * 1e3, row["ours"] / row["pillow"]))
    return f"Feeding a pair takes {ours} ms of CPU time, {ratio} times the {pillow} ms in which Pillow decodes it."


def _cases(document: Document) -> str:
    steps = _step_names(rows_of(document))
    header = ["case", "variant", *(f"{name}{suffix}, ms" for name in steps.values() for suffix in MODES.values())]
    header += ["spread", *(f"time / ours{suffix}" for suffix in MODES.values()), "peak MiB", "rate", "status"]
    lines = []
    for name, variants in by_case(document).items():
        for index, (variant, row) in enumerate(variants.items()):
            times = [_time(row, step, mode, 1e-3) for step in steps for mode in MODES]
            pairs = [(seconds(row, mode), seconds(ours(variants), mode)) for mode in MODES]
            ratios = [f"{theirs / own:.2f}" if theirs and own else "" for theirs, own in pairs]
            peak = peak_bytes(row)
            rest = ["" if peak is None else figure(peak / 2**20), _rate(row, document), _status(row)]
            lines.append(["" if index else name, variant, *times, _spread(row), *ratios, *rest])
    return markdown(header, lines)


def launch_costs(document: Document) -> str:
    steps = _step_names(document["rows"])
    header = ["call", "variant", *(f"{name}, µs" for name in steps.values()), "our launches", "status"]
    lines = []
    for row in document["rows"]:
        times = [_time(row, step, "python", 1e-6) for step in steps]
        lines.append([row["name"], row["variant"], *times, str(row.get("launches") or ""), _status(row)])
    return markdown(header, lines)


def tuning(document: Document) -> str:
    lines = []
    for key, outcome in document.get("outcomes", {}).items():
        gain = f"{outcome['speedup']:.2f}" if outcome["speedup"] else f"the default: {outcome['default']}"
        lines.append([key, outcome["config"], gain, str(outcome["tried"]), str(outcome["rejected"])])
    slower = ", ".join(document.get("torch_ahead", [])) or "none"
    table = markdown(["entry", "config", "default's time / its time", "tried", "rejected"], lines)
    return f"{table}\n\nSize classes where PyTorch was measured faster: {slower}."


def _status(row: Row) -> str:
    return "" if row["status"] == "ok" else row["status"]
