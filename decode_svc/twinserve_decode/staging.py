"""A decode step's inputs and results in their host-side forms, for all replicas at once."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from twinserve_decode.request import PACKED_CHOICE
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
        row_replicas = np.array([row.lease.replica for row in rows])
        counts = np.bincount(row_replicas)
        size = bucket_for(int(counts.max()))
        self.places = np.empty_like(row_replicas)
        for replica, count in enumerate(counts.tolist()):
            self.places[row_replicas == replica] = replica * size + np.arange(count)
        values = _describe(rows)
        values[Input.LIVE_ROWS] = counts[row_replicas]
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
    choices = np.frombuffer(b"".join([row.request.choice.packed for row in rows]), PACKED_CHOICE)
    integers[Input.TOKEN_ID] = [_input_token(row) for row in rows]
    integers[Input.POSITION] = [row.position for row in rows]
    integers[Input.SLOT] = [row.lease.slot for row in rows]
    integers[Input.TOP_COUNT] = choices["top_count"]
    if choices["temperature"].any():
        integers[Input.TOP_K] = choices["top_k"]
        floats[Input.TEMPERATURE] = choices["temperature"]
        floats[Input.TOP_P], floats[Input.MIN_P] = choices["top_p"], choices["min_p"]
        floats[Input.UNIFORM] = draw_uniforms(choices["seed"], integers[Input.POSITION])
    return integers


def _input_token(row: Row) -> int:
    known = row.request.token_ids
    return known[row.position] if row.position < len(known) else ON_DEVICE
