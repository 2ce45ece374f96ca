"""The `fusedet` command. Each public module here is one subcommand, run by its function `command`."""

import importlib
import pkgutil
import sys

import typer

from fusedet.console import guarded_streams, printable

app = typer.Typer(
    help="Train, evaluate and ship multispectral detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        app.command(_module.name)(guarded_streams()(importlib.import_module(f"{__name__}.{_module.name}").command))


def main() -> None:
    """Run the command line, turning a refusal into one message and exit status 1."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (ValueError, OSError) as refusal:
        sys.exit(printable(f"fusedet: {refusal}"))
