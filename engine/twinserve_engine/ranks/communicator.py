"""Collectives over token rows. Each tier has a communicator of its own."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from twinserve_engine.ranks.topology import Scope, Topology


class Communicator:
    """`counts` is how many rows each member of the scope owns. No collective waits on the host."""

    def __init__(self, topology: Topology) -> None:
        """Every rank makes its communicators in the same order."""
        self.topology = topology
        self.groups: dict[Scope, dist.ProcessGroup] = {}
        for scope in sorted({topology.sharding(scope).scope for scope in Scope} - {Scope.RANK}):
            self.groups[scope], _ = dist.new_subgroups(len(topology.members(scope)))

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
        if not pad:
            dist.reduce_scatter(out, list(x.split(list(counts))), group=self.groups[scope])
            return out
        if min(counts) < most:
            padded = x.new_zeros((len(counts), *out.shape))
            for target, rows in zip(padded, x.split(list(counts)), strict=True):
                target[: len(rows)] = rows
            x = padded.flatten(0, 1)
        dist.reduce_scatter_tensor(out, x, group=self.groups[scope])
        return out[:own]

    def all_gather(self, x: Tensor, scope: Scope, counts: Sequence[int] | None = None) -> Tensor:
        """Without `counts`, every member has as many rows as this one."""
        size = len(self.topology.members(scope))
        if counts is not None and min(counts) < max(counts):
            # gloo gathers only equal sizes, and padding could multiply the traffic.
            return self.all_to_all(torch.cat([x] * size), scope, [len(x)] * size, counts)
        out = x.new_empty((size * len(x), *x.shape[1:]))
        if len(x):
            dist.all_gather_into_tensor(out, x, group=self.groups[scope])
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
