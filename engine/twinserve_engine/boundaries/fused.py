"""Kernels that do a boundary's all-reduce, add and norm in one."""

from typing import Protocol

import torch
from torch import Tensor

from twinserve_common.errors import StartupError
from twinserve_engine.boundaries.plan import Policy, Stack, build_plan
from twinserve_engine.boundaries.steps import ReduceAddAndNormalize
from twinserve_engine.models.model import Model
from twinserve_engine.ranks.communicator import Communicator
from twinserve_engine.ranks.topology import Scope
from twinserve_kernels.parameters import Norm


class FusedEntry(Protocol):
    """All-reduce over a replica, add and norm, in one."""

    def takes(self, x: Tensor) -> bool:
        """Must give one answer on all ranks of the replica."""

    def __call__(self, residual: Tensor, x: Tensor, scale: float, norm: Norm) -> Tensor: ...


def open_fused_entries(model: Model, communicator: Communicator) -> list[FusedEntry]:
    """For --enable-fused-all-reduce, in the order in which they are tried."""
    return [SymmetricMemoryEntry(model, communicator)]


def require_nvidia(device: str) -> None:
    """`device` is the setting, as this is checked before anything slow."""
    if torch.version.hip or device == "cpu" or not torch.cuda.device_count():
        raise StartupError("--enable-fused-all-reduce needs NVIDIA GPUs")


def require_fusable(stack: Stack, policy: Policy) -> None:
    if stack.has_streams:
        raise StartupError(
            "--enable-fused-all-reduce cannot apply: this model mixes several residual streams"
        )
    if not any(isinstance(step, ReduceAddAndNormalize) for step in build_plan(stack, policy)):
        raise StartupError(
            "--enable-fused-all-reduce cannot apply: in this layout, a tier never all-reduces over "
            "an attention replica before a norm (`twinserve plan` shows the steps)"
        )


class SymmetricMemoryEntry:
    """Each rank reads the others' partial sums straight from their memory."""

    def __init__(self, model: Model, communicator: Communicator) -> None:
        # Triton exists only on Linux.
        from twinserve_kernels.triton import all_reduce
        from twinserve_kernels.triton.device import describe_gpu
        from twinserve_kernels.triton.launcher import Launcher

        replica, device = communicator.topology.attention, model.kernels.device
        self._most_rows = rows = all_reduce.MOST_ROWS

        def share(dtype: torch.dtype, *shape: int) -> tuple[Tensor, ...]:
            return communicator.peer_buffers(Scope.REPLICA, (rows, *shape), dtype, device)

        parts = share(model.kernels.dtype, 2, model.config.hidden_size)
        self._peers = all_reduce.Peers(replica.index, parts, share(torch.int32, replica.size))
        self._launch = Launcher(describe_gpu(device))
        self._run = all_reduce.all_reduce_add_norm

    def takes(self, x: Tensor) -> bool:
        return 0 < len(x) <= self._most_rows

    def __call__(self, residual: Tensor, x: Tensor, scale: float, norm: Norm) -> Tensor:
        return self._run(self._launch, self._peers, residual, x, scale, norm)
