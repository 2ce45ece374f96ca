"""Writing a detector as ONNX."""

import io
import json
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import onnx
import torch
from torch import Tensor

from fusedet.data.limits import check_image_size
from fusedet.data.options import CAMERA_OPTIONS
from fusedet.export.check import TENSOR_TOLERANCE, Agreement, compare_with_pytorch
from fusedet.export.graph import DetectorGraph
from fusedet.files import write_atomically
from fusedet.modalities import CHANNEL_NAMES
from fusedet.nets.detector import Detector, resize
from fusedet.nets.folding import folded
from fusedet.prediction.inference import detecting

OPSET = 17  # the first with LayerNormalization, and the last that TensorRT 8.6 reads
CONTRACT_VERSION = 1


def _test_pattern(shape: tuple[int, int, int, int], seed: int) -> Tensor:
    """Blobs under fine noise: no two places alike, so that scores don't tie."""
    generator = torch.Generator().manual_seed(seed)
    blobs = torch.nn.functional.interpolate(torch.rand(*shape[:2], 9, 12, generator=generator), shape[2:])
    return 0.8 * blobs + 0.2 * torch.rand(shape, generator=generator)


def _metadata(graph: DetectorGraph, frame: tuple[int, int]) -> dict[str, str]:
    model = graph.model
    entries = {
        "contract_version": CONTRACT_VERSION,
        "model": model.config.name,
        "classes": model.classes,
        "boxes": model.config.boxes,
        "channels": [CHANNEL_NAMES[channel] for channel in model.config.channels],
        "frame_size": {"width": frame[0], "height": frame[1]},
        "pad_value": [model.config.mean[channel] for channel in model.config.channels],
        **{name: getattr(model.config, name) for name in CAMERA_OPTIONS},
        "nms": graph.nms,
        "conf": model.score_threshold,
        "nms_iou": model.nms_iou,
        "max_detections": model.max_detections,
    }
    return {key: json.dumps(value) for key, value in entries.items()}


def _trace(graph: DetectorGraph, opset: int) -> onnx.ModelProto:
    """The tracing exporter, since it is the one that torchvision's Faster R-CNN is written for."""
    example, buffer = _test_pattern(graph.shape, seed=0), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of shapes becoming constants, as intended; the check has the last word
        try:
            torch.onnx.export(
                graph,
                (example,),
                buffer,  # type: ignore[arg-type]
                input_names=["images"],
                output_names=graph.output_names,
                opset_version=opset,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(f"this model can't be exported at opset {opset}: {str(error).splitlines()[0]}") from error
    proto = onnx.load_from_string(buffer.getvalue())
    # Shape inference can't see through NMS, though what comes out of the graph is padded to a fixed shape.
    for output, tensor in zip(proto.graph.output, graph(example)):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, tensor.shape))
    return proto


def export_onnx(
    model: Detector,
    path: Path,
    frame: tuple[int, int],
    *,
    nms: bool = True,
    batch: int = 1,
    opset: int = OPSET,
    samples: Sequence[Tensor] = (),
) -> Agreement:
    """Export a CPU model, with its present thresholds, for frames of `frame` = (width, height) before scaling.

    The file is written only if onnxruntime agrees with PyTorch on a test pattern and on the images in `samples`.
    """
    check_image_size("the frame", *frame)
    size = model.config.scaled_size(frame[1], frame[0])
    with detecting(model):
        graph = DetectorGraph(model, (batch, len(model.config.channels), *size), nms)
        proto = _trace(DetectorGraph(folded(model), graph.shape, nms), opset)  # checked against the model as it is
        batches = [_test_pattern(graph.shape, seed=1)]  # not the traced input, so that a baked-in branch shows
        batches += [resize(model.pick_channels(image), size).expand(graph.shape).contiguous() for image in samples]
        agreement = compare_with_pytorch(proto.SerializeToString(), graph, batches)
    if not agreement.holds:
        raise ValueError(
            f"{path} was not written, since onnxruntime disagrees with PyTorch: the error before NMS is "
            f"{agreement.tensor_error:.1e} (at most {TENSOR_TOLERANCE:.0e} passes), and {agreement.unexplained} "
            f"detections differ where PyTorch has {agreement.detections}"
        )
    del proto.graph.output[len(graph.output_names) :]
    proto.producer_name, proto.producer_version = "fusedet", version("fusedops")
    onnx.helper.set_model_props(proto, _metadata(graph, frame))
    onnx.checker.check_model(proto)
    write_atomically(path, proto.SerializeToString())
    return agreement
