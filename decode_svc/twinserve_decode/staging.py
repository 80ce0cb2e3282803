"""A decode step's inputs and results in their host-side forms, for all replicas at once."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from twinserve_decode.sampling import draw_uniforms
from twinserve_decode.scheduler import Row
from twinserve_engine.tokens import ScoredToken, read_tokens

ON_DEVICE = -1


class Input(IntEnum):
    """Rows of the int32 input array, which one copy uploads. Floats are stored as their bits."""

    LIVE_ROWS = 0  # Of the row's replica, and 0 in a pad row.
    TOKEN_ID = 1  # Or ON_DEVICE, for the token that the slot's previous step sampled.
    POSITION = 2
    SLOT = 3
    TOP_K = 4
    TOP_COUNT = 5
    TEMPERATURE = 6
    TOP_P = 7
    MIN_P = 8
    UNIFORM = 9


class StagedStep:
    """Every replica's rows are padded to the same bucket. All zeros is a pad row."""

    def __init__(
        self, rows: Sequence[Row], replicas: int, bucket_for: Callable[[int], int]
    ) -> None:
        self._rows = rows
        row_replicas = [row.lease.replica for row in rows]
        counts = Counter(row_replicas)
        size = bucket_for(max(counts.values()))
        places = {replica: iter(range(replica * size, (replica + 1) * size)) for replica in counts}
        self.places = [next(places[replica]) for replica in row_replicas]
        values = _describe(rows)
        values[Input.LIVE_ROWS] = [counts[replica] for replica in row_replicas]
        # [input, replica, row]
        self.inputs = np.zeros((len(Input), replicas, size), np.int32)
        self.inputs.reshape(len(Input), -1)[:, self.places] = values

    def read_tokens(self, results: np.ndarray) -> list[ScoredToken]:
        """`results` has a row for each place."""
        top_counts = (row.request.choice.top_logprobs or 0 for row in self._rows)
        return read_tokens(results[self.places], top_counts)


def _describe(rows: Sequence[Row]) -> np.ndarray:
    integers = np.zeros((len(Input), len(rows)), np.int32)
    floats = integers.view(np.float32)
    choices = [row.request.choice for row in rows]
    integers[Input.TOKEN_ID] = [_input_token(row) for row in rows]
    integers[Input.POSITION] = [row.position for row in rows]
    integers[Input.SLOT] = [row.lease.slot for row in rows]
    integers[Input.TOP_COUNT] = [choice.top_logprobs or 0 for choice in choices]
    if any(choice.temperature for choice in choices):
        integers[Input.TOP_K] = [choice.top_k for choice in choices]
        floats[Input.TEMPERATURE] = [choice.temperature for choice in choices]
        floats[Input.TOP_P] = [choice.top_p for choice in choices]
        floats[Input.MIN_P] = [choice.min_p for choice in choices]
        seeds = np.array([choice.seed for choice in choices], np.uint64)
        floats[Input.UNIFORM] = draw_uniforms(seeds, integers[Input.POSITION])
    return integers


def _input_token(row: Row) -> int:
    known = row.request.token_ids
    return known[row.position] if row.position < len(known) else ON_DEVICE
