"""Reading paired data sets as they lie on disk."""

from fusedet.data.dataset import PairedDataset
from fusedet.data.events import bin_events
from fusedet.data.opening import open_dataset, open_splits
from fusedet.data.options import DataOptions
from fusedet.data.record import save_data_record

__all__ = ["DataOptions", "PairedDataset", "bin_events", "open_dataset", "open_splits", "save_data_record"]
