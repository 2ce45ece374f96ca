"""Comparing an exported graph, run in onnxruntime, with the PyTorch model."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnxruntime
import torch
from torch import Tensor

from fusedet.boxes import Boxes, corners_of, iou, is_oriented, rows_of
from fusedet.export.graph import DetectorGraph
from fusedet.nets.detector import Detector

TENSOR_TOLERANCE = 1e-3  # of a tensor's largest value
BOX_TOLERANCE = 0.1  # pixels
SCORE_TOLERANCE = 1e-3
UNEXPLAINED_SHARE = 0.02  # a near-tie among Faster R-CNN's proposals leaves no trace among its detections


@dataclass
class Agreement:
    frames: int = 0
    tensor_error: float = 0.0
    """The largest error before NMS, relative to its tensor's largest value."""
    detections: int = 0
    """PyTorch's, of which the graph gives `identical`."""
    identical: int = 0
    unexplained: int = 0
    """On either side, with no counterpart and no tie to account for that."""

    @property
    def holds(self) -> bool:
        return self.tensor_error <= TENSOR_TOLERANCE and self.unexplained <= UNEXPLAINED_SHARE * 2 * self.detections


def _apart(first: Tensor, second: Tensor) -> Tensor:
    """The largest difference between boxes. At 45 degrees, rounding decides which corner comes first."""
    if not is_oriented(first):
        return (first - second).abs().amax(dim=-1)
    turns = ((corners_of(first).roll(turn, -2) - corners_of(second)).abs().amax(dim=(-2, -1)) for turn in range(4))
    return torch.stack(list(turns)).amin(dim=0)


def _compare(ours: Boxes, theirs: Boxes, model: Detector) -> tuple[int, int]:
    """How many of our detections they have too, and how many of the rest no tie explains.

    Rounding decides which of two equal scores wins NMS, and which side of a threshold a score falls on.
    """
    alike = ours["labels"][:, None] == theirs["labels"]
    lead = theirs["scores"] - ours["scores"][:, None]
    apart = _apart(rows_of(ours)[:, None], rows_of(theirs))
    identical = (alike & (lead.abs() <= SCORE_TOLERANCE) & (apart <= BOX_TOLERANCE)).any(dim=1)
    overlapping = torch.zeros_like(alike)
    overlapping[~identical] = iou(rows_of(ours)[~identical], rows_of(theirs)) > model.nms_iou - 1e-3
    suppressed = (alike & overlapping & (lead >= -SCORE_TOLERANCE)).any(dim=1)
    cuts = torch.cat([theirs["scores"][-1:], torch.tensor([model.score_threshold])])
    at_the_cut = ((ours["scores"][:, None] - cuts).abs() <= SCORE_TOLERANCE).any(dim=1)
    if len(theirs["scores"]) == model.max_detections:
        at_the_cut |= ours["scores"] < cuts[0]
    return int(identical.sum()), int((~(identical | suppressed | at_the_cut)).sum())


def compare_with_pytorch(onnx_bytes: bytes, graph: DetectorGraph, batches: Sequence[Tensor]) -> Agreement:
    """Check the tensors before NMS, which always say something, and the detections, of which there may be none."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(onnx_bytes, options, providers=["CPUExecutionProvider"])
    agreement, model, first_probe = Agreement(), graph.model, len(graph.output_names) if graph.nms else 0
    for batch in batches:
        outputs = [torch.from_numpy(array) for array in session.run(None, {"images": batch.numpy()})]
        agreement.frames += len(batch)
        decoded = model.decode(pixels := graph.pixels(batch))
        corners_at = (0 if graph.nms else 2) if model.config.boxes == "oriented" else None
        for place, (actual, expected) in enumerate(zip(outputs[first_probe:], graph.before_nms(decoded), strict=True)):
            apart = _apart(actual.flatten(2), expected.flatten(2)) if place == corners_at else actual - expected
            error = apart.abs().max() / expected.abs().max().clamp_min(1e-6)
            agreement.tensor_error = max(agreement.tensor_error, float(error.nan_to_num(torch.inf, torch.inf)))
        if graph.nms:
            references = model.detections(decoded, pixels, graph.shape[2:])
            named = dict(zip(graph.output_names, outputs))
            for index, (reference, count) in enumerate(zip(references, named.pop("count"))):
                exported = {name: values[index, :count] for name, values in named.items()}
                identical, missing = _compare(reference, exported, model)
                agreement.detections += len(reference["scores"])
                agreement.identical += identical
                agreement.unexplained += missing + _compare(exported, reference, model)[1]
    return agreement
