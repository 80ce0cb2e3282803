"""Computes a step's chunks as one packed batch per replica, described from host integers."""

from collections.abc import Callable
from itertools import chain

import numpy as np
from torch import Tensor

from twinserve_engine.boundaries.forward import Forward
from twinserve_engine.boundaries.plan import Policy, Stack, choose_reduction, declare_stack
from twinserve_engine.boundaries.rows import StepRows
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.loading import LoadedModel
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Topology
from twinserve_engine.tokens import read_tokens
from twinserve_kernels.batch import Batch, Span
from twinserve_prefill.scheduler import ROLE, Chunk, Scoring
from twinserve_prefill.scoring import score_rows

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
        stack, policy = declare_boundaries(loaded.model.config, self._topology)
        whole_stack = declare_stack(loaded.model.config, self._topology, feeds_head=True)
        self._communicator = loaded.world.communicator(ROLE)
        self._forward = Forward(loaded, self._communicator, stack, policy)
        self._forward_to_head = Forward(loaded, self._communicator, whole_stack, policy)
        self._compute_everywhere = loaded.world.share(ROLE, self._compute)

    def run(self, chunks: list[Chunk]) -> Callable[[], None]:
        """Fills the cache, and never samples. The function records any scores asked for."""
        self._loaded.pool.map_pages(chunk.lease for chunk in chunks)
        chunks = sorted(chunks, key=lambda chunk: chunk.lease.replica)
        table = np.array(list(map(_describe, chunks)), np.int32).T
        token_ids = np.fromiter(chain.from_iterable(c.token_ids for c in chunks), np.int32)
        scores = self._compute_everywhere(table, token_ids)
        if scores is None:
            return lambda: None
        download = self._loaded.device.download(scores)

        def record_scores() -> None:
            download.marker.wait()
            results = download.array
            for chunk in chunks:
                if (scoring := chunk.scoring) is not None:
                    own, results = np.split(results, [len(chunk.token_ids)])
                    scoring.tokens.extend(read_tokens(own, [scoring.top_logprobs] * len(own)))

        return record_scores

    def warm_up(self, chunk_tokens: int) -> None:
        """Runs every class of step that has kernels of its own, on the scratch page and slot."""
        context = self._loaded.capacity.context_length

        def chunk(replica: int, start: int, count: int) -> Chunk:
            scratch = Lease("warm-up", slot=0, replica=replica)
            # Steps of one token also run the kernels that scoring adds.
            scoring = (Scoring(0, 0), 0) if count == 1 else (None, -1)
            return Chunk(0, scratch, min(start, context - count), [0] * count, *scoring)

        for power in range((chunk_tokens - 1).bit_length() + 1):
            rows = min(1 << power, chunk_tokens)
            for longest, start in (context, 0), (context, _LATE_POSITION), (-(-rows // 4), 0):
                longest = min(longest, context)
                counts = [min(longest, rows - first) for first in range(0, rows, longest)]
                for busy in sorted({1, self._topology.replicas}):
                    self.run([chunk(replica, start, n) for replica in range(busy) for n in counts])

    def _compute(self, table: np.ndarray, token_ids: np.ndarray) -> Tensor | None:
        """`table` has a column for each chunk, as `_describe` gives it."""
        topology, (replicas, slots, starts, counts, following, top_counts) = self._topology, table
        own = replicas == topology.replica
        own_rows = np.repeat(own, counts)

        def by_replica(rows: np.ndarray) -> list[int]:
            return np.bincount(replicas, rows, topology.replicas).astype(int).tolist()

        batch = self._pack(slots[own], starts[own], counts[own], token_ids[own_rows])
        rows = StepRows(batch, by_replica(counts), topology, self._loaded.device)
        if not (scored := following >= 0).any():
            self._forward(rows)
            return None
        targets = np.roll(token_ids, -1)
        targets[np.cumsum(counts) - 1] = following
        targets[np.repeat(~scored, counts)] = -1
        forward, top = self._forward_to_head, int(top_counts.max())
        scores = score_rows(self._loaded, forward, forward(rows), batch, targets[own_rows], top)
        return self._communicator.gather_replicas(scores, by_replica(counts * scored))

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


def _describe(chunk: Chunk) -> tuple[int, ...]:
    lease, top = chunk.lease, chunk.scoring.top_logprobs if chunk.scoring else 0
    return lease.replica, lease.slot, chunk.start, len(chunk.token_ids), chunk.next_token_id, top
