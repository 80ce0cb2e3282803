"""From what a client sent to the tokens that the model reads."""

from dataclasses import dataclass

from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.request import ChatRequest, CompletionRequest
from twinserve_gateway.resume_offsets import find_resume_offsets
from twinserve_gateway.workers import ModelLimits

_SLICE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    # Token counts at which later prompts are expected to part from this one.
    resume_offsets: list[int]


def build_prompt(
    request: CompletionRequest | ChatRequest, tokenizer: Tokenizer | None, limits: ModelLimits
) -> Prompt:
    try:
        if isinstance(request, ChatRequest):
            return _chat_prompt(request, _require(tokenizer), limits)
        token_ids = request.prompt
        if isinstance(token_ids, str):
            token_ids = _encode(token_ids, _require(tokenizer), limits, add_special_tokens=True)
        _check_prompt(token_ids, limits)
        return Prompt(token_ids, [len(token_ids)])
    except ValueError as error:
        field = "messages" if isinstance(request, ChatRequest) else "prompt"
        raise InvalidRequestError(field, str(error)) from error


def _chat_prompt(request: ChatRequest, tokenizer: Tokenizer, limits: ModelLimits) -> Prompt:
    if tokenizer.chat_template is None:
        raise ValueError("this model has no chat template; send a prompt to complete")
    messages = [message.for_template() for message in request.messages]
    text = tokenizer.render_chat(messages)
    # A chat template writes its own BOS.
    token_ids = _encode(text, tokenizer, limits, add_special_tokens=False)
    _check_prompt(token_ids, limits)
    return Prompt(token_ids, find_resume_offsets(tokenizer, messages, text, len(token_ids)))


def _require(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise ValueError("this model has no tokenizer; send a prompt of token ids")
    return tokenizer


def _encode(
    text: str, tokenizer: Tokenizer, limits: ModelLimits, *, add_special_tokens: bool
) -> list[int]:
    if len(text) > _SLICE_CHARACTERS:
        _refuse_if_far_too_long(text, tokenizer, limits.context_length)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _refuse_if_far_too_long(text: str, tokenizer: Tokenizer, context_length: int) -> None:
    """Counts slice by slice, so that a huge text costs little. Cuts make the count inexact."""
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        count += len(tokenizer.encode(piece, add_special_tokens=False))
        if count > 2 * context_length:
            raise ValueError(
                f"{len(text)} characters cannot fit the context length of {context_length} tokens"
            )


def _check_prompt(token_ids: list[int], limits: ModelLimits) -> None:
    if not token_ids:
        raise ValueError("must hold at least one token")
    if len(token_ids) >= limits.context_length:
        raise ValueError(
            f"{len(token_ids)} tokens leave no room for a reply "
            f"in the context length of {limits.context_length}"
        )
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < limits.vocab_size:
            raise ValueError(
                f"token id {token_id} is outside the model's vocabulary of {limits.vocab_size}"
            )
