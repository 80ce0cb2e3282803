"""What a request's own history does to its logits: penalties, bias, min_tokens and a grammar.

All of it follows from the prompt and the tokens generated so far, so a resumed request is shaped
exactly as it would have been.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Protocol


@dataclass(frozen=True)
class Shaping:
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0


class Matcher(Protocol):
    def consume_token(self, sampled_token: int) -> bool: ...

    def compute_bitmask(self) -> bytes: ...

    def get_error(self) -> str: ...


class Shaper:
    """For each of `token_ids`, a logit is scaled toward -inf by its divisor and gets its addend."""

    def __init__(
        self,
        shaping: Shaping,
        prompt: Iterable[int],
        generated: Sequence[int],
        stop_token_ids: Collection[int],
        grammar: Future[Matcher] | None = None,
    ) -> None:
        """`grammar` resolves to a matcher that has already consumed `generated`."""
        self._shaping = shaping
        self._stop_token_ids = stop_token_ids
        self._grammar = grammar
        self._counts = Counter(generated)
        self._generated = len(generated)
        self._repeated = {*prompt, *generated} if shaping.repetition_penalty != 1 else set()
        # A prompt may hold most of the vocabulary, so its entries are made in bulk.
        self.token_ids = array("i", self._repeated)
        self.divisors = array("f", [shaping.repetition_penalty]) * len(self.token_ids)
        self.addends = array("f", [0]) * len(self.token_ids)
        self._entries = {token_id: entry for entry, token_id in enumerate(self.token_ids)}
        for token_id in {*self._counts, *shaping.logit_bias, *stop_token_ids}:
            self._update(token_id)

    @property
    def is_ready(self) -> bool:
        """A grammar compiles on another thread, while the prompt is computed."""
        return self._grammar is None or self._grammar.done()

    @property
    def error(self) -> str:
        """Why the grammar cannot go on, if it cannot."""
        if self._grammar is None:
            return ""
        return str(self._grammar.exception() or self._grammar.result().get_error())

    def allowed_bits(self) -> bytes | None:
        """One bit per token, lowest first. None allows all."""
        return None if self._grammar is None else self._grammar.result().compute_bitmask()

    def accept(self, token_id: int) -> None:
        self._counts[token_id] += 1
        self._generated += 1
        self._repeated.add(token_id)
        self._update(token_id)
        if self._generated == self._shaping.min_tokens:
            for stop_token_id in self._stop_token_ids:
                self._update(stop_token_id)
        if self._grammar is not None:
            self._grammar.result().consume_token(token_id)

    def _update(self, token_id: int) -> None:
        shaping, count = self._shaping, self._counts[token_id]
        divisor = shaping.repetition_penalty if token_id in self._repeated else 1
        addend = shaping.logit_bias.get(token_id, 0)
        if count:
            addend -= shaping.presence_penalty + count * shaping.frequency_penalty
        if self._generated < shaping.min_tokens and token_id in self._stop_token_ids:
            addend = -inf
        if (entry := self._entries.get(token_id)) is not None:
            self.divisors[entry], self.addends[entry] = divisor, addend
        elif (divisor, addend) != (1, 0):
            self._entries[token_id] = len(self.token_ids)
            self.token_ids.append(token_id)
            self.divisors.append(divisor)
            self.addends.append(addend)
