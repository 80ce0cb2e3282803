"""Which token rows of one step each rank owns."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from twinserve_engine.devices.interface import Device
from twinserve_engine.layers.block import Rows
from twinserve_engine.ranks.topology import Scope, Topology
from twinserve_kernels.batch import Batch


class StepRows:
    """Rows are ordered replica by replica, and a replica's ranks own nearly equal slices."""

    def __init__(
        self,
        batch: Batch,
        replica_rows: Sequence[int],
        topology: Topology,
        device: Device,
        is_real: Tensor | None = None,
    ) -> None:
        """`batch` is this replica's. `is_real` marks the rows of all replicas that are not pads."""
        self._topology = topology
        ranks = topology.replica_size
        self._counts = [(rows + i) // ranks for rows in replica_rows for i in range(ranks)]
        self._starts = list(accumulate(self._counts, initial=0))

        def real_in(scope: Scope) -> Tensor | None:
            return None if is_real is None else is_real[self.span(scope, within=Scope.WORLD)]

        # Kernels skip the pads after a replica's live rows, but a dispatcher would send them.
        own = topology.attention.scope
        self._rows = {own: Rows(batch, real_in(own) if topology.dispatches else None, self._counts)}
        # Only norms and feed-forward blocks see other rows than their replica's, and those need no
        # more of a batch than the count of its rows.
        for scope in topology.scopes - set(self._rows):
            span = self.span(scope, within=Scope.WORLD)
            live_rows = device.upload(np.array([span.stop - span.start], np.int32))
            self._rows[scope] = Rows(
                replace(batch, live_rows=live_rows), real_in(scope), self._counts
            )
        self.batch = batch

    def of(self, scope: Scope) -> Rows:
        return self._rows[scope]

    def counts(self, scope: Scope) -> list[int]:
        """How many rows each member of the scope owns."""
        members = self._topology.members(scope)
        return self._counts[members.start : members.stop]

    def span(self, scope: Scope, within: Scope) -> slice:
        members, origin = self._topology.members(scope), self._topology.members(within).start
        starts = self._starts
        return slice(starts[members.start] - starts[origin], starts[members.stop] - starts[origin])
