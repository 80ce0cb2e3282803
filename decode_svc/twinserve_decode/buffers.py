"""The fixed buffers that captured steps read and write, and their host-side forms."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from twinserve_decode.request import SampledToken
from twinserve_decode.sampling import draw_uniforms
from twinserve_decode.scheduler import Row
from twinserve_engine.devices.interface import Download
from twinserve_engine.loading import LoadedModel
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import MAX_TOP_LOGPROBS, SamplingRows

_ON_DEVICE = -1


class _Input(IntEnum):
    """Rows of the int32 input buffer, which one copy fills. Floats are stored as their bits."""

    LIVE_ROWS = 0
    TOKEN_ID = 1  # Or _ON_DEVICE, for the token that the slot's previous step sampled.
    POSITION = 2
    SLOT = 3
    TOP_K = 4
    TOP_COUNT = 5
    TEMPERATURE = 6
    TOP_P = 7
    UNIFORM = 8


class StepBuffers:
    """Sized for the largest batch; a bucket uses the first rows. All zeros is all padding."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._device = loaded.device
        self._page_table = loaded.pool.page_table
        # A multiple of 4, which keeps every field on the 16-byte boundary that GPU loads prefer.
        self._rows = rows = -(-loaded.capacity.slots // 4) * 4
        self._inputs = self._page_table.new_zeros((len(_Input), rows))
        self._token_ids = self._page_table.new_zeros(rows)
        self._row_starts = self._device.upload(np.arange(rows + 1, dtype=np.int32))
        self._sampled_by_slot = self._page_table.new_zeros(loaded.capacity.slots + 1)
        self._chosen = self._page_table.new_zeros((2, rows))
        self._top = self._page_table.new_zeros((2, rows, MAX_TOP_LOGPROBS))
        self.logits = self._page_table.new_empty(
            (rows, loaded.model.config.vocab_size), dtype=torch.float32
        )

    def batch(self, size: int) -> Batch:
        return Batch(
            token_ids=self._token_ids[:size],
            positions=self._inputs[_Input.POSITION, :size],
            row_slots=self._inputs[_Input.SLOT, :size],
            row_starts=self._row_starts[: size + 1],
            live_rows=self._inputs[_Input.LIVE_ROWS, :1],
            page_table=self._page_table,
            spans=None,
        )

    def sampling_rows(self, size: int) -> SamplingRows:
        floats = self._inputs.view(torch.float32)
        return SamplingRows(
            temperature=floats[_Input.TEMPERATURE, :size],
            top_p=floats[_Input.TOP_P, :size],
            top_k=self._inputs[_Input.TOP_K, :size],
            uniform=floats[_Input.UNIFORM, :size],
            top_count=self._inputs[_Input.TOP_COUNT, :size],
            token_ids=self._chosen[0, :size],
            logprobs=self._chosen[1, :size].view(torch.float32),
            top_token_ids=self._top[0, :size],
            top_logprobs=self._top[1, :size].view(torch.float32),
        )

    def fill(self, rows: Sequence[Row]) -> None:
        staged = np.zeros((len(_Input), self._rows), np.int32)
        staged[_Input.LIVE_ROWS] = len(rows)
        integers = staged[:, : len(rows)]
        floats = integers.view(np.float32)
        choices = [row.request.choice for row in rows]
        integers[_Input.TOKEN_ID] = [_input_token(row) for row in rows]
        integers[_Input.POSITION] = [row.position for row in rows]
        integers[_Input.SLOT] = [row.lease.slot for row in rows]
        integers[_Input.TOP_COUNT] = [choice.top_logprobs for choice in choices]
        if any(choice.temperature for choice in choices):
            integers[_Input.TOP_K] = [choice.top_k for choice in choices]
            floats[_Input.TEMPERATURE] = [choice.temperature for choice in choices]
            floats[_Input.TOP_P] = [choice.top_p for choice in choices]
            seeds = np.array([choice.seed for choice in choices], np.uint64)
            floats[_Input.UNIFORM] = draw_uniforms(seeds, integers[_Input.POSITION])
        self._inputs.copy_(self._device.upload(staged))
        given = self._inputs[_Input.TOKEN_ID]
        sampled = self._sampled_by_slot.index_select(0, self._inputs[_Input.SLOT])
        torch.where(given == _ON_DEVICE, sampled, given, out=self._token_ids)

    def collect(self, rows: Sequence[Row]) -> Download:
        """Keeps the sampled tokens for the next step, and starts their copy to the host."""
        count = len(rows)
        slots = self._inputs[_Input.SLOT, :count]
        self._sampled_by_slot.index_copy_(0, slots.long(), self._chosen[0, :count])
        top_count = max(row.request.choice.top_logprobs for row in rows)
        results: list[Tensor] = [self._chosen[:, :count, None], self._top[:, :count, :top_count]]
        return self._device.download(torch.cat(results, dim=2))


def read_tokens(rows: Sequence[Row], collected: np.ndarray) -> list[SampledToken]:
    """`collected` is [ids or logprobs, row, chosen token then likeliest ones]."""
    ids, logprobs = collected[0].tolist(), collected[1].view(np.float32).tolist()
    tokens = []
    for row, row_ids, row_logprobs in zip(rows, ids, logprobs, strict=True):
        top = slice(1, 1 + row.request.choice.top_logprobs)
        tokens.append(SampledToken(row_ids[0], row_logprobs[0], row_ids[top], row_logprobs[top]))
    return tokens


def _input_token(row: Row) -> int:
    known = row.request.token_ids
    return known[row.position] if row.position < len(known) else _ON_DEVICE
