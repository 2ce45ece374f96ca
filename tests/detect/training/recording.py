"""A graph without a GPU: the calls of a part are recorded once, and exactly those are made again."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet.training.graphs import Graphs

aten = torch.ops.aten
# What a CUDA graph can't hold: values read by the host, shapes that depend on values, and copies from the host.
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.is_nonzero}
UNCAPTURABLE = READS | {aten.lift_fresh, aten.repeat_interleave}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class RecordedGraphs(Graphs):
    """As with a CUDA graph, no Python of the part runs again, and every result lands where the first one lay."""

    replays = 0

    def rehearse(self, part, *tensors):
        return part(*tensors)

    def capture(self, work):
        with Calls() as recording:
            outputs = work()
        for func, args, _, _ in recording.calls:
            by_mask = "index" in func.__name__ and any(x.dtype == torch.bool for x in tensors_in(args[1:2]))
            if func.overloadpacket in UNCAPTURABLE or by_mask:
                raise RuntimeError(f"operation not permitted when stream is capturing: {func}")

        calls = pytree.tree_map_only(torch.Tensor, lambda x: x.data, recording.calls)  # unseen by autograd

        def replay():
            RecordedGraphs.replays += 1
            for func, args, kwargs, first in calls:
                if not func.is_view and torch.Tag.inplace_view not in func.tags:
                    for place, result in zip(tensors_in(first), tensors_in(func(*args, **kwargs))):
                        if place.data_ptr() != result.data_ptr():
                            place.copy_(result)

        return replay, outputs
