"""Handing each epoch's row of the log to TensorBoard."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from fusedet.training.reports import SCORES
from fusedet.training.state import Row

Logger = Callable[[Row], object]


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs a package that is not installed: pip install tensorboard")


@contextmanager
def tensorboard_logger(folder: Path, history: Sequence[Row]) -> Iterator[Logger]:
    """A resumed run's curves are drawn again from `history`, in place of whatever the stopped one left."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=0) as writer:

        def log(row: Row) -> None:
            for name, value in row.items():
                if name != "epoch":
                    writer.add_scalar(f"{'val' if name in SCORES else 'train'}/{name}", value, row["epoch"])
            writer.flush()

        for row in history:
            log(row)
        yield log
