"""A model's vocabulary as llguidance sees it. The gateway checks grammars, and decode runs them."""

from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from twinserve_common.tokenizer.base import Tokenizer

# llguidance marks a token that is never text with a byte that UTF-8 does not use.
_SPECIAL = b"\xff"
# For each mask, llguidance tokenises the text that the grammar forces next, such as a key.
_REMEMBERED_FRAGMENTS = 4096
_SHORT_FRAGMENT_CHARACTERS = 128


class GrammarVocabulary:
    """Slow to build, so make it once. Any thread may then use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        """Raises ValueError for a model that could never end a constrained reply."""
        ends = sorted(token_id for token_id in eos_ids if 0 <= token_id < vocab_size)
        if not ends:
            raise ValueError("structured output needs a model with an end-of-sequence token")
        view = _TokenizerView(tokenizer, vocab_size, ends)
        self._tokenizer = LLTokenizer(TokenizerWrapper(view), eos_token=ends)

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start. Raises ValueError with llguidance's reason."""
        limits = LLParserLimits(verbose_errors=False)  # Which would quote the output.
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _TokenizerView:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: list[int]) -> None:
        self._encode = tokenizer.encode_fragment
        self._encode_short = lru_cache(_REMEMBERED_FRAGMENTS)(self._encode)
        self.eos_token_id = ends[0]
        special = tokenizer.special_ids.union(ends)
        self.tokens = [
            _SPECIAL * (token_id in special) + (tokenizer.token_bytes(token_id) or b"")
            for token_id in range(vocab_size)
        ]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # llguidance tries bytes first.
            raise TypeError
        is_short = len(text) <= _SHORT_FRAGMENT_CHARACTERS
        return self._encode_short(text) if is_short else self._encode(text)
