"""Computes a step's chunks as one packed batch per replica, described from host integers."""

from itertools import chain

import numpy as np

from twinserve_engine.boundaries.forward import Forward
from twinserve_engine.boundaries.plan import Policy, Stack, choose_reduction, declare_stack
from twinserve_engine.boundaries.rows import StepRows
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.loading import LoadedModel
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Topology
from twinserve_kernels.batch import Batch, Span
from twinserve_prefill.scheduler import ROLE, Chunk

# Far enough into a prompt for attention to need all the scratch memory that it ever does.
_LATE_POSITION = 32_768


def declare_boundaries(config: ModelConfig, topology: Topology) -> tuple[Stack, Policy]:
    """Replicas have many rows, in ragged counts, so the plan spares bytes rather than calls."""
    policy = Policy(choose_reduction(config, topology, ragged=True), gathers_partial_sums=False)
    return declare_stack(config, topology, feeds_head=False), policy


class PrefillRunner:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._topology = loaded.world.topology
        self._forward = Forward(
            *declare_boundaries(loaded.model.config, self._topology),
            loaded.model,
            loaded.pool.shard.layer_caches,
            loaded.world.communicator(ROLE),
        )
        self._compute_everywhere = loaded.world.share(ROLE, self._compute)

    def run(self, chunks: list[Chunk]) -> None:
        """Its only result is in the cache: prefill never samples."""
        self._loaded.pool.map_pages(chunk.lease for chunk in chunks)
        table = [(c.lease.replica, c.lease.slot, c.start, len(c.token_ids)) for c in chunks]
        token_ids = np.fromiter(chain.from_iterable(c.token_ids for c in chunks), np.int32)
        self._compute_everywhere(np.array(table, np.int32).T, token_ids)

    def warm_up(self, chunk_tokens: int) -> None:
        """Runs every class of step that has kernels of its own, on the scratch page and slot."""
        context = self._loaded.capacity.context_length

        def chunk(replica: int, start: int, count: int) -> Chunk:
            scratch = Lease("warm-up", slot=0, replica=replica)
            return Chunk(0, scratch, min(start, context - count), [0] * count)

        for power in range((chunk_tokens - 1).bit_length() + 1):
            rows = min(1 << power, chunk_tokens)
            for longest, start in (context, 0), (context, _LATE_POSITION), (-(-rows // 4), 0):
                longest = min(longest, context)
                counts = [min(longest, rows - first) for first in range(0, rows, longest)]
                for busy in sorted({1, self._topology.replicas}):
                    self.run([chunk(replica, start, n) for replica in range(busy) for n in counts])

    def _compute(self, table: np.ndarray, token_ids: np.ndarray) -> None:
        """`table` has a column for each chunk: its replica, slot, start and count."""
        topology, (replicas, slots, starts, counts) = self._topology, table
        own = replicas == topology.replica
        batch = self._pack(slots[own], starts[own], counts[own], token_ids[np.repeat(own, counts)])
        replica_rows = np.bincount(replicas, counts, topology.replicas).astype(int).tolist()
        self._forward(StepRows(batch, replica_rows, topology, self._loaded.device))

    def _pack(
        self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, token_ids: np.ndarray
    ) -> Batch:
        row_starts = np.cumulative_sum(counts, include_initial=True)
        fields = {
            "token_ids": token_ids,
            "positions": np.arange(len(token_ids)) + np.repeat(starts - row_starts[:-1], counts),
            "row_slots": np.repeat(slots, counts),
            "row_starts": row_starts,
            "live_rows": row_starts[-1:],
        }
        # One copy carries them all. Each starts on the 16-byte boundary that GPU kernels assume.
        staged = np.zeros((len(fields), len(token_ids) // 4 * 4 + 4), np.int32)
        for row, values in zip(staged, fields.values(), strict=True):
            row[: len(values)] = values
        rows = self._loaded.device.upload(staged)
        batch = Batch(
            **{name: row[: len(fields[name])] for name, row in zip(fields, rows, strict=True)},
            page_table=self._loaded.pool.shard.page_table,
            spans=tuple(map(Span, starts.tolist(), counts.tolist())),
        )
        return self._loaded.model.kernels.prepare(batch) if batch.spans else batch
