from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedet.commands._data_options import DataArgument, with_data_options
from fusedet.commands._model_options import Overwrite
from fusedet.data import report
from fusedet.data.catalog import Catalog
from fusedet.data.options import DataOptions
from fusedet.data.problems import FAULT
from fusedet.files import claimed_file
from fusedet.prediction.drawing import save_picture


@with_data_options
def command(
    data: DataArgument,
    out: Annotated[Path | None, typer.Option(help="The sheet's file or folder. By default inspect.jpg.")] = None,
    pairs: Annotated[int, typer.Option(min=0, max=64, help="How many pairs the sheet shows; 0 for no sheet.")] = 8,
    every: Annotated[bool, typer.Option("--all", help="List every place, not only ten of each harmless kind.")] = False,
    overwrite: Overwrite = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Show how a data set is read: its layout, counts and problems, and a sheet of pairs with their boxes."""

    data_options.setdefault("boxes", "oriented")  # so that they are drawn as they were labelled
    catalog = Catalog(data, DataOptions(**data_options))
    sheet_file = claimed_file(out, Path("inspect.jpg"), (".jpg", ".jpeg", ".png"), overwrite)
    with sheet_file if pairs else nullcontext() as out:
        datasets, problems = report.index_all(catalog)
        report.print_summary(catalog, datasets)
        problems += report.check_offset(datasets)
        report.print_problems(problems, every)
        if out and any(datasets):
            save_picture(report.sample_sheet(datasets, pairs), out)
            print(f"sheet: {out}")
    if any(problem.kind == FAULT for problem in problems) and not catalog.options.skip_bad:
        raise ValueError("the faults above would stop a run; mend them, or leave those pairs out with --skip-bad")
