"""A request as the decode tier holds it, and what comes out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from twinserve_decode.shaping import Shaper
from twinserve_engine.tokens import ScoredToken

PACKED_CHOICE = np.dtype(
    [
        *((name, np.int32) for name in ("top_k", "top_count")),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p")),
        ("seed", np.uint64),
    ]
)


@dataclass(frozen=True)
class TokenChoice:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0
    # None: nobody will read the logprobs, which a shaped request then gets after its shaping.
    top_logprobs: int | None = 0

    @cached_property
    def packed(self) -> bytes:
        """As one `PACKED_CHOICE`. Every step needs it, for every row."""
        fields = self.top_k, self.top_logprobs or 0, self.temperature, self.top_p, self.min_p
        return np.array((*fields, self.seed), PACKED_CHOICE).tobytes()


class Ending(Enum):
    STOP = auto()
    LENGTH = auto()
    PREEMPTED = auto()
    FAILED = auto()
    INVALID = auto()


@dataclass(slots=True)  # Not frozen, which is three times as slow to make.
class Output:
    request_id: int
    position: int = 0
    token: ScoredToken | None = None
    ending: Ending | None = None
    error: str = ""


@dataclass(frozen=True, slots=True)
class DecodeRequest:
    request_id: int
    token_ids: Sequence[int]  # The prompt, then the tokens generated so far.
    prompt_length: int
    max_tokens: int
    stop_token_ids: frozenset[int]
    choice: TokenChoice
    prefill_address: str
    # Requests of one gateway share this, and it gets all of a step's outputs in one call.
    deliver: Callable[[list[Output]], object]
    shaper: Shaper | None = None

    @property
    def final_length(self) -> int:
        return self.prompt_length + self.max_tokens
