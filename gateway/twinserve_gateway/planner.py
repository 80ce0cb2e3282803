"""Turns a request into what each of its choices asks of the workers. It may take a while."""

from copy import deepcopy
from dataclasses import dataclass

from twinserve.v1.worker_pb2 import AddRequest, RunRequest
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.detokenizer import Detokenizer
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.formats import detect_format
from twinserve_gateway.grammars import GrammarChecker
from twinserve_gateway.prompts import Echo, Prompt, Prompts, blaming
from twinserve_gateway.reader import Reader
from twinserve_gateway.request import ChatRequest, CompletionRequest, Request, Sampling
from twinserve_gateway.sampling import check_token_ids, choice_seed, token_choice
from twinserve_gateway.workers import ModelLimits

# Echoed tokens, over all choices, times the logprobs that each reports.
MAX_PROMPT_LOGPROBS = 1 << 22
_DEFAULT_COMPLETION_TOKENS = 16
_SLICE_TOKENS = 1 << 15


@dataclass(frozen=True)
class ChoicePlan:
    add: AddRequest
    run: RunRequest
    reader: Reader
    echo: Echo | None
    # What to blame if its grammar fails.
    grammar_field: str


class Planner:
    """Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], defaults: Sampling
    ) -> None:
        self.tokenizer = tokenizer
        self.prompts = Prompts(tokenizer)
        self._eos_ids = eos_ids
        self._defaults = defaults
        self._grammars = GrammarChecker(eos_ids)

    def plan(
        self, request: CompletionRequest | ChatRequest, tenant: bytes, limits: ModelLimits
    ) -> list[ChoicePlan]:
        """Prompt by prompt, n for each."""
        if request.stop and self.tokenizer is None:
            raise InvalidRequestError("stop", "this model has no tokenizer, so it makes no text")
        if isinstance(request, ChatRequest):
            prompts = [self.prompts.for_chat(request, limits)]
        else:
            prompts = [self.prompts.for_completion(each, limits) for each in request.prompts]
        echoes = isinstance(request, CompletionRequest) and request.echo
        if echoes:
            _check_prompt_logprobs(request, prompts)
        grammar, grammar_field = self._grammar(request, prompts[0], limits.vocab_size)
        choice = token_choice(request, self._defaults, grammar, limits.vocab_size)
        stop_token_ids = self._stop_token_ids(request, limits.vocab_size)

        plans = []
        for prompt in prompts:
            echo = self.prompts.echo(prompt) if echoes else None
            add = AddRequest(
                prompt_length=len(prompt.token_ids),
                max_tokens=_max_tokens(request, len(prompt.token_ids), limits.context_length),
                stop_token_ids=stop_token_ids,
                choice=choice,
            )
            run = RunRequest(
                cache_salt=tenant + request.cache_salt.encode(),
                resume_offsets=prompt.resume_offsets,
            )
            _fill_tokens(add, run, prompt.token_ids)
            if echo and request.top_logprobs is not None and run.token_ids:
                run.scoring.next_token_id = add.token_ids[-1]
                run.scoring.top_logprobs = choice.top_logprobs
            for index in range(request.n):
                reader = self._reader(request, prompt, echo)
                plan = ChoicePlan(deepcopy(add), deepcopy(run), reader, echo, grammar_field)
                plan.add.choice.seed = choice_seed(request.seed, index)
                plans.append(plan)
        return plans

    def _stop_token_ids(self, request: Request, vocab_size: int) -> list[int]:
        check_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
        eos_ids = () if request.ignore_eos else self._eos_ids
        token_ids = {*request.stop_token_ids, *(i for i in eos_ids if 0 <= i < vocab_size)}
        if request.min_tokens and len(token_ids) == vocab_size:
            raise InvalidRequestError("min_tokens", "every token is a stop token")
        return sorted(token_ids)

    def _grammar(self, request: Request, prompt: Prompt, vocab_size: int) -> tuple[str, str]:
        """And the field that asks for it. Both are empty if the reply is free."""
        if not request.is_constrained:
            return "", ""
        rule, field = request.content_rule(), request.constraint_field
        if isinstance(request, ChatRequest) and (request.must_call or rule is None):
            field = "tools"
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request, name):
                raise InvalidRequestError(name, f"cannot hold when {field} decides the reply's end")
        with blaming(field):
            if isinstance(request, ChatRequest):
                grammar = self.prompts.chat.format.grammar(
                    prompt.text or "",
                    request.callable_tools(),
                    request.must_call,
                    request.may_call_several,
                    rule,
                )
            else:  # A completion has neither reasoning nor calls, whatever the model.
                grammar = detect_format(None).grammar("", None, False, False, rule)
            self._grammars.check(grammar, self.prompts.tokenizer, vocab_size)
        return grammar, field

    def _reader(self, request: Request, prompt: Prompt, echo: Echo | None) -> Reader:
        if not isinstance(request, ChatRequest):
            detokenizer = Detokenizer(self.tokenizer, starts_text=False)
            return Reader(request, detokenizer, text_offset=len(echo.text) if echo else 0)
        chat = self.prompts.chat
        return Reader(
            request,
            Detokenizer(self.tokenizer, starts_text=True, shown_ids=chat.marker_ids),
            parser=chat.format.parser(prompt.text or "", request.callable_tools()),
            may_call_several=request.may_call_several,
        )


def _fill_tokens(add: AddRequest, run: RunRequest, token_ids: list[int]) -> None:
    """In slices, between which the event loop can take the GIL."""
    for start in range(0, len(token_ids), _SLICE_TOKENS):
        for message in add, run:
            message.token_ids.extend(token_ids[start : start + _SLICE_TOKENS])
    del run.token_ids[-1]


def _check_prompt_logprobs(request: Request, prompts: list[Prompt]) -> None:
    tokens = request.n * sum(len(prompt.token_ids) for prompt in prompts)
    if tokens * (1 + (request.top_logprobs or 0)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            "echo", f"tokens times logprobs is over the limit of {MAX_PROMPT_LOGPROBS}"
        )


def _max_tokens(request: Request, prompt_length: int, context_length: int) -> int:
    room = context_length - prompt_length
    max_tokens = request.max_tokens
    if max_tokens is None:
        default = max(_DEFAULT_COMPLETION_TOKENS, request.min_tokens)
        max_tokens = room if isinstance(request, ChatRequest) else min(room, default)
    if max_tokens > room:
        raise InvalidRequestError(
            request.max_tokens_field,
            f"{max_tokens} is too many: the prompt has {prompt_length} tokens, "
            f"which leaves {room} of the context length of {context_length}",
        )
    if request.min_tokens > max_tokens:
        raise InvalidRequestError("min_tokens", f"is more than the {max_tokens} allowed at most")
    # Prefill works only for a decode request, so an echo alone makes one token and drops it.
    return max(max_tokens, 1)
