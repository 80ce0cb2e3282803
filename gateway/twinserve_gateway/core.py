"""What both fronts share: from a parsed request to a generation that the workers can serve."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

from twinserve.v1.worker_pb2 import AddRequest, RunRequest, TokenChoice
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.access import Access
from twinserve_gateway.admission import Admission
from twinserve_gateway.detokenizer import Detokenizer
from twinserve_gateway.errors import InvalidRequestError, UnknownModelError
from twinserve_gateway.generation import Generation
from twinserve_gateway.prompts import build_prompt
from twinserve_gateway.relay import Relay
from twinserve_gateway.request import ChatRequest, CompletionRequest, Request
from twinserve_gateway.stop_strings import StopStrings
from twinserve_gateway.workers import WorkerPool

_DEFAULT_COMPLETION_TOKENS = 16
# Up to about a millisecond of tokenising stays on the event loop.
_INLINE_CHARACTERS = 2048
_INLINE_MESSAGES = 16
# Tokenising takes a hundred times the text's size in memory, so few prompts may do it at once.
_TOKENIZER_THREADS = 2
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
        access: Access,
        admission: Admission,
    ) -> None:
        self.access = access
        self.admission = admission
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.pool = pool
        self._eos_ids = eos_ids
        self._threads = ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer")

    @property
    def is_ready(self) -> bool:
        return self.pool.can_serve and not self.admission.is_draining

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def check_model(self, model: str | None) -> None:
        if model and model != self.model_name:
            raise UnknownModelError("model", f"this server has {self.model_name!r}, not {model!r}")

    async def accept(self, request: CompletionRequest | ChatRequest, tenant: bytes) -> Generation:
        """Raises whatever can be known to be wrong before a worker is called."""
        with self.admission.admit():
            return await self._prepare(request, tenant)

    async def _prepare(self, request: CompletionRequest | ChatRequest, tenant: bytes) -> Generation:
        self.check_model(request.model)
        if request.stop and self.tokenizer is None:
            raise InvalidRequestError("stop", "this model has no tokenizer, so it makes no text")
        # With no workers, this waits and refuses while the front can still send a status.
        limits = await self.pool.limits()
        if _is_short(request):
            prompt = build_prompt(request, self.tokenizer, limits)
        else:
            prompt = await asyncio.get_running_loop().run_in_executor(
                self._threads, build_prompt, request, self.tokenizer, limits
            )
        eos_ids = () if request.ignore_eos else self._eos_ids
        add = AddRequest(
            token_ids=prompt.token_ids,
            prompt_length=len(prompt.token_ids),
            max_tokens=_max_tokens(request, len(prompt.token_ids), limits.context_length),
            stop_token_ids=sorted(i for i in eos_ids if 0 <= i < limits.vocab_size),
            choice=_token_choice(request, limits.vocab_size),
        )
        run = RunRequest(
            cache_salt=tenant + request.cache_salt.encode(), resume_offsets=prompt.resume_offsets
        )
        return Generation(
            Relay(self.pool, self.admission, add, run),
            len(prompt.token_ids),
            Detokenizer(self.tokenizer, starts_text=isinstance(request, ChatRequest)),
            StopStrings(request.stop),
        )


def _is_short(request: CompletionRequest | ChatRequest) -> bool:
    if isinstance(request, CompletionRequest):
        return len(request.prompt) <= _INLINE_CHARACTERS
    return len(request.messages) <= _INLINE_MESSAGES and (
        sum(len(m.content) + len(m.name or "") for m in request.messages) <= _INLINE_CHARACTERS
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
