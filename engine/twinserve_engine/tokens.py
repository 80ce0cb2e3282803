"""A token with its logprobs, whether decode sampled it or prefill scored it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(slots=True)  # Not frozen, which is three times as slow to make.
class ScoredToken:
    token_id: int
    logprob: float
    top_token_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()


def read_tokens(results: np.ndarray, top_counts: Iterable[int]) -> list[ScoredToken]:
    """From `SamplingRows.results`, keeping as many of the likeliest as each row asked for."""
    ids, logprobs = results[:, 0].tolist(), results.view(np.float32)[:, 1].tolist()
    return [
        ScoredToken(row_ids[0], row_logprobs[0], row_ids[1 : 1 + top], row_logprobs[1 : 1 + top])
        for row_ids, row_logprobs, top in zip(ids, logprobs, top_counts, strict=True)
    ]
