"""Collectives over token rows. Each tier has a communicator of its own."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory as symmetric_memory

from twinserve_common.errors import StartupError
from twinserve_engine.ranks.topology import Scope, Topology

# Ranks may finish loading far apart. Once they serve, the watchdog's far shorter limit applies.
STARTUP_TIMEOUT = timedelta(hours=1)


class Communicator:
    """`counts` is how many rows each member of the scope owns. No collective waits on the host.

    Tensors must be contiguous.
    """

    def __init__(self, topology: Topology) -> None:
        """Every rank makes its communicators in the same order."""
        self.topology = topology
        self._peer_buffers: dict[object, tuple[Tensor, ...]] = {}
        self.groups: dict[Scope, dist.ProcessGroup] = {}
        for scope in sorted(topology.scopes - {Scope.RANK}):
            size = len(topology.members(scope))
            self.groups[scope], _ = dist.new_subgroups(size, timeout=STARTUP_TIMEOUT)
            # NCCL connects and allocates on first use, which must not wait for a request.
            probe = torch.zeros(size, device="cuda" if "nccl" in dist.get_backend() else "cpu")
            self.all_to_all(self.all_reduce(probe, scope), scope, [1] * size, [1] * size)

    def all_reduce(self, x: Tensor, scope: Scope) -> Tensor:
        """In place."""
        if len(x):
            dist.all_reduce(x, group=self.groups[scope])
        return x

    def reduce_scatter(self, x: Tensor, scope: Scope, counts: Sequence[int], pad: bool) -> Tensor:
        """With `pad`, every member's rows travel as if there were as many as the most."""
        own, most = counts[self.topology.sharding(scope).index], max(counts)
        if not most:
            return x
        out = x.new_empty((most if pad else own, x.shape[1]))
        if min(counts) < most:
            if not pad:
                dist.reduce_scatter(out, list(x.split(list(counts))), group=self.groups[scope])
                return out
            padded = x.new_zeros((len(counts), *out.shape))
            for target, rows in zip(padded, x.split(list(counts)), strict=True):
                target[: len(rows)] = rows
            x = padded.flatten(0, 1)
        # Newer torch warns about the name that older torch needs.
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(out, x, group=self.groups[scope])
        return out[:own]

    def all_gather(self, x: Tensor, scope: Scope, counts: Sequence[int] | None = None) -> Tensor:
        """Without `counts`, every member has as many rows as this one."""
        size = len(self.topology.members(scope))
        if counts is not None and min(counts) < max(counts):
            # gloo gathers only equal sizes, and padding could multiply the traffic.
            return self.all_to_all(torch.cat([x] * size), scope, [len(x)] * size, counts)
        out = x.new_empty((size * len(x), *x.shape[1:]))
        if len(x):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(out, x, group=self.groups[scope])
        return out

    def all_to_all(
        self, x: Tensor, scope: Scope, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        out = x.new_empty((sum(received), *x.shape[1:]))
        dist.all_to_all_single(out, x, list(received), list(sent), group=self.groups[scope])
        return out

    def gather_replicas(self, x: Tensor, replica_rows: Sequence[int]) -> Tensor:
        """Every replica's rows, where all the ranks of a replica hold the same ones."""
        topology = self.topology
        if topology.replicas == 1:
            return x
        ranks = range(topology.replica_size)
        counts = [0 if rank else rows for rows in replica_rows for rank in ranks]
        return self.all_gather(x[: counts[topology.rank]], Scope.WORLD, counts)

    def peer_buffers(
        self, scope: Scope, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, ...]:
        """One zeroed buffer on each member, all of which this rank's kernels can address.

        The same request gets the same buffers. None is ever freed: ranks would do so at different
        times, and their allocators must stay in step.
        """
        key = scope, shape, dtype
        if key not in self._peer_buffers:
            try:
                own = symmetric_memory.empty(shape, dtype=dtype, device=device)
                handle = symmetric_memory.rendezvous(own, self.groups[scope])
            except RuntimeError as error:
                raise StartupError(
                    f"symmetric memory needs GPUs that can map each other's memory: {error}"
                ) from error
            own.zero_()
            handle.barrier()  # Nobody writes to a buffer before its owner has zeroed it.
            self._peer_buffers[key] = tuple(
                own if peer == handle.rank else handle.get_remote_tensor(peer, shape, dtype)
                for peer in range(handle.world_size)
            )
        return self._peer_buffers[key]
