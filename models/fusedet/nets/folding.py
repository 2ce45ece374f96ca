"""A detector's copy for inference."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypeVar

from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

from fusedet.nets.detector import Detector
from fusedops.nn import Sequential, folding
from fusedops.runtime.layers import is_stock

Model = TypeVar("Model", bound=Detector)

_TIMM_PAIRS: dict[type, list[tuple[str, str]]] = {
    BasicBlock: [("conv1", "bn1"), ("conv2", "bn2")],
    Bottleneck: [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")],
}


def folded(model: Model) -> Model:
    """A frozen copy in eval mode, with batch norms folded into their convolutions. `model` is left as it is.

    Of a timm backbone, only the layers whose wiring is known are folded: those of ResNets and CSP networks, and chains.
    """
    copy = folding.folded(model, _timm_pairs)
    for module in list(copy.modules()):
        if type(module) is ConvNormAct and is_stock(nn.Conv2d, module.conv) and is_stock(BatchNormAct2d, module.bn):
            _fold_unit(module)
    return copy.eval().requires_grad_(False)


def _timm_pairs(module: Any) -> Iterable[tuple[str, str]]:
    if type(module) is FeatureListNet:
        return [pair for pair in pairwise(module) if pair[0] not in module.return_layers]
    return _TIMM_PAIRS.get(type(module), [])


def _fold_unit(unit: Any) -> None:
    """timm keeps the activation inside the norm."""
    if unit.bn.running_mean is not None:
        unit.conv = Sequential(folding.fused(unit.conv, unit.bn), unit.bn.drop, unit.bn.act)
        unit.bn = nn.Identity()
