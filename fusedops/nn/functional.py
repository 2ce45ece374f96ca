"""The smaller fused steps that the blocks are built from, and their folding for inference."""

from fusedops.depthwise import depthwise_conv3x3
from fusedops.layer_norm import add_layer_norm
from fusedops.nn.folding import folded
from fusedops.nn.sequential import Branch, concatenated, forked, sequential
from fusedops.sigmoid_gate import sigmoid_gate

__all__ = [
    "Branch",
    "add_layer_norm",
    "concatenated",
    "depthwise_conv3x3",
    "folded",
    "forked",
    "sequential",
    "sigmoid_gate",
]
