"""Starting from earlier weights, whose classes or fusion may differ."""

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from fusedet.nets.detector import Detector
from fusedet.nets.heads.anchors import ANCHORS_PER_CELL


def transfer(model: Detector, earlier: Mapping[str, Tensor], earlier_classes: Sequence[str]) -> list[str]:
    """Copy each tensor that fits, and the output rows of classes with the same name. Return the keys left fresh."""
    fresh = []
    for key, tensor in model.state_dict().items():
        source, rows = earlier.get(key), _row_names(key, model.classes)
        if source is None or source.shape[1:] != tensor.shape[1:] or (not rows and source.shape != tensor.shape):
            fresh.append(key)
        elif rows:
            earlier_rows = dict(zip(_row_names(key, earlier_classes), source))
            for name, row in zip(rows, tensor):
                row.copy_(earlier_rows.get(name, row))
        else:
            tensor.copy_(source)
    return fresh


def _row_names(key: str, classes: Sequence[str]) -> list[Hashable]:
    """What each row of an output layer predicts; empty for the other layers."""
    names = [name.casefold() for name in classes]
    if key.startswith("head.predictors."):
        return [(anchor, field) for anchor in range(ANCHORS_PER_CELL) for field in (*range(5), *names)]
    if key.startswith("roi_heads.box_predictor."):
        return [(name, part) for name in (None, *names) for part in range(4 if "bbox_pred" in key else 1)]
    return []
