"""Starting from earlier weights, whose classes or fusion may differ."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fusedet.nets.detector import Detector


def transfer(model: Detector, earlier: Mapping[str, Tensor], earlier_classes: Sequence[str]) -> list[str]:
    """Copy each tensor that fits, and the output rows of classes with the same name. Return the keys left fresh."""
    names, earlier_names = ([name.casefold() for name in classes] for classes in (model.classes, earlier_classes))
    fresh = []
    for key, tensor in model.state_dict().items():
        source, rows = earlier.get(key), model.output_rows(key, names)
        if source is None or source.shape[1:] != tensor.shape[1:] or (not rows and source.shape != tensor.shape):
            fresh.append(key)
        elif rows:
            earlier_rows = dict(zip(model.output_rows(key, earlier_names), source))
            for name, row in zip(rows, tensor):
                row.copy_(earlier_rows.get(name, row))
        else:
            tensor.copy_(source)
    return fresh
