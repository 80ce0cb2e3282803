"""The fixed buffers that captured steps read and write."""

from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from twinserve_decode.staging import ON_DEVICE, Input
from twinserve_engine.boundaries.rows import StepRows
from twinserve_engine.loading import LoadedModel
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import SamplingRows


class StepBuffers:
    """Sized for the largest bucket; a smaller one uses the first rows. They start as padding."""

    def __init__(self, loaded: LoadedModel, largest_bucket: int) -> None:
        self._device = loaded.device
        self._topology = loaded.world.topology
        self._page_table = table = loaded.pool.shard.page_table
        # A multiple of 4, which keeps every field on the 16-byte boundary that GPU loads prefer.
        rows = -(-largest_bucket // 4) * 4
        self._inputs = table.new_zeros((len(Input), rows))
        self._is_real = table.new_zeros(self._topology.replicas * rows, dtype=torch.bool)
        self._token_ids = table.new_zeros(rows)
        self._row_starts = self._device.upload(np.arange(rows + 1, dtype=np.int32))
        self._sampled_by_slot = table.new_zeros(loaded.capacity.slots + 1)
        self._sampling = SamplingRows.greedy(rows, table.device)
        self.logits = table.new_empty((rows, loaded.model.config.vocab_size), dtype=torch.float32)

    def step_rows(self, size: int) -> StepRows:
        batch = Batch(
            token_ids=self._token_ids[:size],
            positions=self._inputs[Input.POSITION, :size],
            row_slots=self._inputs[Input.SLOT, :size],
            row_starts=self._row_starts[: size + 1],
            live_rows=self._inputs[Input.LIVE_ROWS, :1],
            page_table=self._page_table,
            spans=None,
        )
        batch, topology = self._device.kernels.prepare(batch), self._topology
        return StepRows(batch, [size] * topology.replicas, topology, self._device, self._is_real)

    def sampling_rows(self, size: int) -> SamplingRows:
        floats = self._inputs.view(torch.float32)
        staged = replace(
            self._sampling,
            temperature=floats[Input.TEMPERATURE],
            top_p=floats[Input.TOP_P],
            top_k=self._inputs[Input.TOP_K],
            min_p=floats[Input.MIN_P],
            uniform=floats[Input.UNIFORM],
            top_count=self._inputs[Input.TOP_COUNT],
        )
        return SamplingRows(*(getattr(staged, field.name)[:size] for field in fields(staged)))

    def fill(self, staged_inputs: np.ndarray) -> None:
        staged, size = self._device.upload(staged_inputs), staged_inputs.shape[2]
        inputs = self._inputs[:, :size].copy_(staged[:, self._topology.replica])
        if self._topology.size > 1:
            live_rows = staged[Input.LIVE_ROWS].flatten()
            self._is_real[: len(live_rows)].copy_(live_rows)
        given = inputs[Input.TOKEN_ID]
        sampled = self._sampled_by_slot.index_select(0, inputs[Input.SLOT])
        torch.where(given == ON_DEVICE, sampled, given, out=self._token_ids[:size])

    def keep_sampled(self, token_ids: Tensor) -> None:
        """For the next step, which may be queued before the host has seen them."""
        slots = self._inputs[Input.SLOT, : len(token_ids)].long()
        self._sampled_by_slot.index_copy_(0, slots, token_ids)
