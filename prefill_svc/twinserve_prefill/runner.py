"""Computes a step's chunks as one packed batch, described entirely from host integers."""

from itertools import chain

import numpy as np

from twinserve_engine.boundaries.forward import forward
from twinserve_engine.boundaries.plan import build_plan, declare_stages
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.loading import LoadedModel
from twinserve_kernels.batch import Batch, Span
from twinserve_prefill.scheduler import Chunk

# Far enough into a prompt for attention to need all the scratch memory that it ever does.
_LATE_POSITION = 32_768


class PrefillRunner:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._plan = build_plan(declare_stages(loaded.model.config), feeds_head=False)

    def run(self, chunks: list[Chunk]) -> None:
        """Its only result is in the cache: prefill never samples."""
        model, pool = self._loaded.model, self._loaded.pool
        pool.map_pages(chunk.lease for chunk in chunks)
        forward(self._plan, model, pool.layer_caches, model.kernels.prepare(self._pack(chunks)))

    def warm_up(self, chunk_tokens: int) -> None:
        """Runs every class of step that has kernels of its own, on the scratch page and slot."""
        scratch, context = Lease("warm-up", slot=0), self._loaded.capacity.context_length

        def chunk(start: int, count: int) -> Chunk:
            return Chunk(0, scratch, min(start, context - count), [0] * count)

        for rows in {
            min(1 << power, chunk_tokens) for power in range(chunk_tokens.bit_length() + 1)
        }:
            for longest, start in (context, 0), (context, _LATE_POSITION), (-(-rows // 4), 0):
                longest = min(longest, context)
                counts = [min(longest, rows - first) for first in range(0, rows, longest)]
                self.run([chunk(start, count) for count in counts])

    def _pack(self, chunks: list[Chunk]) -> Batch:
        counts = [len(chunk.token_ids) for chunk in chunks]
        fields = {
            "token_ids": np.fromiter(chain.from_iterable(c.token_ids for c in chunks), np.int32),
            "positions": np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]),
            "row_slots": np.repeat([chunk.lease.slot for chunk in chunks], counts),
            "row_starts": np.cumsum([0, *counts]),
            "live_rows": np.array([sum(counts)]),
        }
        # One copy carries them all. Each starts on the 16-byte boundary that GPU kernels assume.
        staged = np.zeros((len(fields), sum(counts) // 4 * 4 + 4), np.int32)
        for row, values in zip(staged, fields.values(), strict=True):
            row[: len(values)] = values
        rows = self._loaded.device.upload(staged)
        return Batch(
            **{name: row[: len(fields[name])] for name, row in zip(fields, rows, strict=True)},
            page_table=self._loaded.pool.page_table,
            spans=tuple(Span(chunk.start, len(chunk.token_ids)) for chunk in chunks),
        )
