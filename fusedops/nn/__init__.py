"""The papers' blocks. Those with two inputs take `block(a, b)` or `block([a, b])`."""

from fusedops.nn import functional
from fusedops.nn.bite import BiTE
from fusedops.nn.cft import CFT
from fusedops.nn.cmffm import CMFFM
from fusedops.nn.cssa import CSSA
from fusedops.nn.efem import EFEM
from fusedops.nn.gaff import GAFF
from fusedops.nn.icafusion import ICAFusion
from fusedops.nn.mage import MAGE
from fusedops.nn.msffm import MSFFM
from fusedops.nn.sequential import Sequential

__all__ = ["CFT", "CMFFM", "CSSA", "EFEM", "GAFF", "MAGE", "MSFFM", "BiTE", "ICAFusion", "Sequential", "functional"]
