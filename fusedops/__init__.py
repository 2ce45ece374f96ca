"""Fused ops for multispectral object detection. The papers' blocks are in `fusedops.nn`."""

from fusedops import nn
from fusedops.attention import bidirectional_cross_attention
from fusedops.batch_norm import batch_norm_act
from fusedops.dynamic_conv import dynamic_dilated_conv
from fusedops.exchange import gated_exchange
from fusedops.hybrid_pool import hybrid_pool_diff_conv
from fusedops.runtime.backend import get_backend, set_backend, use_backend

__version__ = "0.1.0"

__all__ = [
    "batch_norm_act",
    "bidirectional_cross_attention",
    "dynamic_dilated_conv",
    "gated_exchange",
    "get_backend",
    "hybrid_pool_diff_conv",
    "nn",
    "set_backend",
    "use_backend",
]
