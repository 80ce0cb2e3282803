"""Checks and fills the messages that both tiers' services exchange with a gateway."""

from collections.abc import Iterable

from twinserve.v1 import worker_pb2
from twinserve_engine.loading import LoadedModel
from twinserve_engine.tokens import ScoredToken


def check_token_ids(loaded: LoadedModel, token_ids: Iterable[int]) -> None:
    """Raises ValueError for ids that kernels, which index unchecked, must never see."""
    if (highest := max(token_ids, default=0)) >= loaded.model.config.vocab_size:
        raise ValueError(f"token id {highest} is outside the vocabulary")


def check_length(loaded: LoadedModel, tokens: int) -> None:
    """Likewise for the length of a sequence."""
    if not tokens:
        raise ValueError("token_ids is empty")
    if tokens > (limit := loaded.capacity.context_length):
        raise ValueError(f"{tokens} tokens are past this worker's context of {limit}")


def write_token(entry: worker_pb2.DecodeOutput, token: ScoredToken) -> None:
    entry.token_id, entry.logprob = token.token_id, token.logprob
    entry.top_token_ids.extend(token.top_token_ids)
    entry.top_logprobs.extend(token.top_logprobs)
