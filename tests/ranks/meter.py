"""Counts what a rank sends, from the tensors that really reach torch's collectives."""

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class Meter(TorchDispatchMode):
    """As a ring would send them. Rank 0's orders, which are broadcasts, are left out."""

    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            named = dict(zip((a.name for a in operation._schema.arguments), args, strict=False))
            group = dist.ProcessGroup.unbox(named["process_group"])
            self.sent += _bytes_sent(operation.overloadpacket.__name__, args, group)
        return operation(*args, **kwargs or {})


def _bytes_sent(name, args, group):
    ranks, rank = group.size(), group.rank()
    match name, args:
        case "allreduce_", [[x], *_]:
            return 2 * x.nbytes * (ranks - 1) / ranks
        case "_reduce_scatter_base_", [out, x, *_]:
            return x.nbytes - out.nbytes
        case "reduce_scatter_", [[out], [parts], *_]:
            return sum(part.nbytes for part in parts) - out.nbytes
        case "_allgather_base_", [_, x, *_]:
            return x.nbytes * (ranks - 1)
        case "alltoall_base_", [_, x, _, _, sent, *_]:
            return x.nbytes - x.split(sent)[rank].nbytes
        case "broadcast_", _:
            return 0
    raise AssertionError(f"{name} is not counted")
