"""What both fronts share: from a parsed request to a generation that the workers can serve."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

from twinserve.v1.worker_pb2 import AddRequest, TokenChoice
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.detokenizer import Detokenizer
from twinserve_gateway.errors import InvalidRequestError, UnknownModelError
from twinserve_gateway.generation import Generation
from twinserve_gateway.relay import relay
from twinserve_gateway.request import ChatRequest, CompletionRequest, Request
from twinserve_gateway.stop_strings import StopStrings
from twinserve_gateway.workers import ModelLimits, WorkerPool

_DEFAULT_COMPLETION_TOKENS = 16
# Up to about a millisecond of tokenising stays on the event loop.
_INLINE_CHARACTERS = 2048
_INLINE_MESSAGES = 16
# Tokenising takes a hundred times the text's size in memory, so few prompts may do it at once.
_TOKENIZER_THREADS = 2
_SLICE_CHARACTERS = 1 << 16
# Below these, float32 arithmetic breaks down, and the choice is greedy in all but name.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-9


class Core:
    def __init__(
        self,
        model_name: str,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        pool: WorkerPool,
    ) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.pool = pool
        self._eos_ids = eos_ids
        self._threads = ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer")

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def check_model(self, model: str | None) -> None:
        if model and model != self.model_name:
            raise UnknownModelError("model", f"this server has {self.model_name!r}, not {model!r}")

    async def accept(self, request: CompletionRequest | ChatRequest) -> Generation:
        """Raises whatever can be known to be wrong before a worker is called."""
        self.check_model(request.model)
        if request.stop and self.tokenizer is None:
            raise InvalidRequestError("stop", "this model has no tokenizer, so it makes no text")
        limits = self.pool.limits()
        if _is_short(request):
            prompt = self._prompt_ids(request, limits)
        else:
            prompt = await asyncio.get_running_loop().run_in_executor(
                self._threads, self._prompt_ids, request, limits
            )
        eos_ids = () if request.ignore_eos else self._eos_ids
        add = AddRequest(
            token_ids=prompt,
            prompt_length=len(prompt),
            max_tokens=_max_tokens(request, len(prompt), limits.context_length),
            stop_token_ids=sorted(i for i in eos_ids if 0 <= i < limits.vocab_size),
            choice=_token_choice(request, limits.vocab_size),
        )
        # With a tier known to be down, refuse while the front can still send a status.
        self.pool.pick()
        return Generation(
            relay(self.pool, add),
            len(prompt),
            Detokenizer(self.tokenizer, starts_text=isinstance(request, ChatRequest)),
            StopStrings(request.stop),
        )

    def _prompt_ids(
        self, request: CompletionRequest | ChatRequest, limits: ModelLimits
    ) -> list[int]:
        try:
            token_ids = self._tokenize(request, limits.context_length)
            _check_prompt(token_ids, limits)
        except ValueError as error:
            field = "messages" if isinstance(request, ChatRequest) else "prompt"
            raise InvalidRequestError(field, str(error)) from error
        return token_ids

    def _tokenize(self, request: CompletionRequest | ChatRequest, context_length: int) -> list[int]:
        if isinstance(request, CompletionRequest) and isinstance(request.prompt, list):
            return request.prompt
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer; send a prompt of token ids")
        if isinstance(request, CompletionRequest):
            text = str(request.prompt)
        elif self.tokenizer.chat_template is None:
            raise ValueError("this model has no chat template; send a prompt to complete")
        else:
            text = self.tokenizer.render_chat(m.for_template() for m in request.messages)
        if len(text) > _SLICE_CHARACTERS:
            _refuse_if_far_too_long(text, self.tokenizer, context_length)
        # A chat template writes its own BOS.
        return self.tokenizer.encode(
            text, add_special_tokens=isinstance(request, CompletionRequest)
        )


def _is_short(request: CompletionRequest | ChatRequest) -> bool:
    if isinstance(request, CompletionRequest):
        return len(request.prompt) <= _INLINE_CHARACTERS
    return len(request.messages) <= _INLINE_MESSAGES and (
        sum(len(m.content) + len(m.name or "") for m in request.messages) <= _INLINE_CHARACTERS
    )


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


def _max_tokens(request: Request, prompt_length: int, context_length: int) -> int:
    room = context_length - prompt_length
    if request.max_tokens is None:
        return room if isinstance(request, ChatRequest) else min(room, _DEFAULT_COMPLETION_TOKENS)
    if request.max_tokens > room:
        raise InvalidRequestError(
            request.max_tokens_field,
            f"{request.max_tokens} is too many: the prompt has {prompt_length} tokens, "
            f"which leaves {room} of the context length of {context_length}",
        )
    return request.max_tokens


def _token_choice(request: Request, vocab_size: int) -> TokenChoice:
    return TokenChoice(
        temperature=request.temperature if request.temperature >= _MIN_TEMPERATURE else 0,
        top_p=max(request.top_p, _MIN_TOP_P),
        top_k=request.top_k if 0 < request.top_k < vocab_size else 0,
        seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
        top_logprobs=min(request.top_logprobs or 0, vocab_size),
    )
