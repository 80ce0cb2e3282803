"""Compiles grammars off the engine thread."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from threading import Lock

from llguidance import LLMatcher

from twinserve_common.grammar import GrammarVocabulary
from twinserve_common.model_files import fetch_metadata
from twinserve_common.settings import WorkerSettings
from twinserve_common.tokenizer.load import load_tokenizer, read_eos_ids
from twinserve_decode.shaping import Matcher

# So that one slow grammar does not hold up every other.
_THREADS = 4
# So that a request's many choices do not fill every thread with the same work.
_REMEMBERED_GRAMMARS = 8


class GrammarCompiler:
    """Loads the tokenizer for its first grammar, since many workers never get one."""

    def __init__(self, settings: WorkerSettings, vocab_size: int) -> None:
        self._folder = fetch_metadata(settings.model, settings.revision)
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._loading = Lock()
        self._vocabulary: GrammarVocabulary | None = None
        self._at_start = lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def compile(self, grammar: str, generated: Sequence[int]) -> Future[Matcher]:
        return self._threads.submit(self._resume, grammar, list(generated))

    def _resume(self, grammar: str, generated: list[int]) -> Matcher:
        matcher = self._at_start(grammar).deep_copy()
        matcher.consume_tokens(generated)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        with self._loading:
            if self._vocabulary is None:
                if (tokenizer := load_tokenizer(self._folder)) is None:
                    raise ValueError("structured output needs a model with a tokenizer")
                eos_ids = read_eos_ids(self._folder, tokenizer)
                self._vocabulary = GrammarVocabulary(tokenizer, self._vocab_size, eos_ids)
        return self._vocabulary.compile(grammar)
