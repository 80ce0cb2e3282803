"""From what a client sent to the tokens that the model reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.chat_prompts import ChatPrompts
from twinserve_gateway.detokenizer import spell, whole_text
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.request import Conversation, TokenizeChat, TokenizeText
from twinserve_gateway.sampling import check_token_ids
from twinserve_gateway.workers import ModelLimits

# Tokenising takes a hundred times the text's size in memory.
MAX_TOKENIZED_TOKENS = 1 << 20
_SLICE_CHARACTERS = 1 << 16
# A text this short is likely to fit and harmless if it does not, so it is tokenised only once.
_LIKELY_BYTES_PER_TOKEN = 6
_HARMLESS_BYTES = 1 << 20
_CUT_TOKENS = 128


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    # Token counts at which later prompts are expected to part from this one.
    resume_offsets: list[int]
    # None for a prompt of token ids.
    text: str | None


@dataclass(frozen=True)
class Echo:
    """A prompt as the start of its reply."""

    token_ids: list[int]
    text: str
    text_offsets: list[int]


class Prompts:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._chat = ChatPrompts(tokenizer) if tokenizer and tokenizer.chat_template else None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer; send a prompt of token ids")
        return self._tokenizer

    @property
    def chat(self) -> ChatPrompts:
        if self.tokenizer.chat_template is None or self._chat is None:
            raise ValueError("this model has no chat template; send a prompt to complete")
        return self._chat

    def for_completion(self, prompt: str | list[int], limits: ModelLimits) -> Prompt:
        with blaming("prompt"):
            if isinstance(prompt, list):
                _check_length(prompt, limits)
                check_token_ids("prompt", prompt, limits.vocab_size)
                return Prompt(prompt, [len(prompt)], None)
            token_ids = self._encode_to_fit(prompt, limits, add_special_tokens=True)
            return Prompt(token_ids, [len(token_ids)], prompt)

    def for_chat(self, conversation: Conversation, limits: ModelLimits) -> Prompt:
        with blaming("messages"):
            chat = self.chat.render(conversation)
            # A chat template writes its own BOS.
            token_ids = self._encode_to_fit(chat.text, limits, add_special_tokens=False)
            return Prompt(token_ids, self.chat.resume_offsets(chat, len(token_ids)), chat.text)

    def echo(self, prompt: Prompt) -> Echo:
        pieces = spell(self._tokenizer, prompt.token_ids)
        text = "".join(pieces) if prompt.text is None else prompt.text
        special_ids = self._tokenizer.special_ids if self._tokenizer else ()
        offsets, offset = [], 0
        for token_id, piece in zip(prompt.token_ids, pieces, strict=True):
            offsets.append(offset)
            # A BOS that the tokenizer added is not in the text.
            if token_id not in special_ids or text.startswith(piece, offset):
                offset = min(offset + len(piece), len(text))
        return Echo(prompt.token_ids, text, offsets)

    def tokenize(self, request: TokenizeText | TokenizeChat) -> list[int]:
        with blaming("prompt" if isinstance(request, TokenizeText) else "messages"):
            if isinstance(request, TokenizeText):
                text, add_special_tokens = request.prompt, request.add_special_tokens
            else:
                text, add_special_tokens = self.chat.render(request).text, False
            if self._is_surely_over(text, MAX_TOKENIZED_TOKENS):
                raise ValueError(f"is over the limit of {MAX_TOKENIZED_TOKENS} tokens")
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: list[int]) -> str:
        with blaming("tokens"):
            return whole_text(self.tokenizer, token_ids)

    def _encode_to_fit(
        self, text: str, limits: ModelLimits, *, add_special_tokens: bool
    ) -> list[int]:
        if self._is_surely_over(text, limits.context_length):
            raise ValueError(
                f"{len(text)} characters cannot fit "
                f"the context length of {limits.context_length} tokens"
            )
        token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        _check_length(token_ids, limits)
        check_token_ids("prompt", token_ids, limits.vocab_size)
        return token_ids

    def _is_surely_over(self, text: str, max_tokens: int) -> bool:
        """Counts slice by slice, so that a huge text costs little. A cut can add a few tokens."""
        likely_bytes = min(_LIKELY_BYTES_PER_TOKEN * max_tokens, _HARMLESS_BYTES)
        if len(text) <= _SLICE_CHARACTERS or len(text.encode()) <= likely_bytes:
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            count += len(self.tokenizer.encode(piece, add_special_tokens=False)) - _CUT_TOKENS
            if count > max_tokens:
                return True
        return False


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Turns a ValueError into a refusal of this field."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(field, str(error)) from error


def _check_length(token_ids: list[int], limits: ModelLimits) -> None:
    if not token_ids:
        raise ValueError("must hold at least one token")
    if len(token_ids) >= limits.context_length:
        raise ValueError(
            f"{len(token_ids)} tokens leave no room for a reply "
            f"in the context length of {limits.context_length}"
        )
