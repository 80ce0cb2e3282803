"""From a request's sampling parameters to what a worker is told."""

import hashlib
import secrets
from collections.abc import Iterable
from pathlib import Path

from twinserve.v1.worker_pb2 import Shaping, TokenChoice
from twinserve_common.errors import StartupError
from twinserve_common.model_files import read_json
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.request import Request, Sampling

# Below these, float32 arithmetic breaks down, and the choice is greedy in all but name.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-9
_SAMPLING_FIELDS = frozenset(Sampling.model_fields)


def read_sampling_defaults(folder: Path) -> Sampling:
    path = folder / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    if config.get("do_sample") is False:
        config["temperature"] = 0
    try:
        return Sampling.parse({name: config.get(name) for name in _SAMPLING_FIELDS})
    except InvalidRequestError as error:
        raise StartupError(f"{path}: {error}") from error


def token_choice(
    request: Request, defaults: Sampling, grammar: str, vocab_size: int
) -> TokenChoice:
    """All but the seed."""
    sent = {name: getattr(request, name) for name in request.model_fields_set & _SAMPLING_FIELDS}
    sampling = defaults.model_copy(update=sent)
    logit_bias = {int(key): bias for key, bias in request.logit_bias.items()}
    check_token_ids("logit_bias", logit_bias, vocab_size)
    shaping = Shaping(
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=logit_bias,
        # With no token to hold back, a minimum needs nothing of the worker.
        min_tokens=request.min_tokens if request.stop_token_ids or not request.ignore_eos else 0,
        grammar=grammar,
    )
    return TokenChoice(
        temperature=sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0,
        top_p=max(sampling.top_p, _MIN_TOP_P),
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        min_p=sampling.min_p,
        top_logprobs=min(request.top_logprobs or 0, vocab_size),
        ignores_logprobs=request.top_logprobs is None,
        shaping=None if shaping == Shaping(repetition_penalty=1) else shaping,
    )


def choice_seed(seed: int | None, index: int) -> int:
    """The first choice is the reply that n=1 gives. The others repeat no nearby seed's."""
    if seed is None:
        return secrets.randbits(64)
    if index == 0:
        return seed % 2**64
    return int.from_bytes(hashlib.sha256(f"{seed % 2**64} {index}".encode()).digest()[:8])


def check_token_ids(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(
                field, f"token id {token_id} is outside the model's vocabulary of {vocab_size}"
            )
