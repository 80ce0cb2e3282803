"""The description of one step that every kernel reads."""

from dataclasses import dataclass

from torch import Tensor

PAGE_SIZE = 16
"""Tokens per page of the KV cache."""


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens of one sequence in a prefill step: positions `start` to `start + count`."""

    start: int
    count: int


@dataclass(frozen=True, slots=True)
class Batch:
    """T token rows of S sequences, each sequence's rows adjacent. All tensors are int32.

    In prefill, `spans` gives every length on the host and there are no pad rows.

    In decode, `spans` is None and T = S is the size of a bucket. The tensors are fixed buffers
    whose contents change between replays of a captured step, so nothing but their shapes may
    decide what is launched. Rows from `live_rows` on are padding, with token 0, position 0 and
    slot 0, whose pages are all page 0. Those are scratch: a kernel may compute pad rows or skip
    them, and what it leaves there, NaN included, must reach no live row.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]; a sequence whose first row is at position 0 starts from no state
    row_slots: Tensor  # [T] the slot of each row's sequence
    row_starts: Tensor  # [S + 1] where each sequence's rows begin
    live_rows: Tensor  # [1]
    page_table: Tensor  # [slots, pages]; token p of a slot is in page [slot, p // PAGE_SIZE]
    spans: tuple[Span, ...] | None
