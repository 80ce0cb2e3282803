"""Makes sure that a grammar is sound, and harmless, before a worker sees it."""

import re
import subprocess
import sys
import threading
from functools import lru_cache

from twinserve_common.grammar import GrammarVocabulary
from twinserve_common.tokenizer.base import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_COMPILE_S = 3
# llguidance overflows its stack on a long chain of $refs, and its time can be quadratic in a
# grammar's size. A grammar this short can do neither, and a longer one is tried in a child process.
_HARMLESS_CHARACTERS = 2 << 10
_REMEMBERED_VERDICTS = 64
# It has a fraction of a thread's usual stack, so that what passes is safe in any thread.
_TRIAL = f"""
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({MAX_COMPILE_S}, {MAX_COMPILE_S}))
threading.stack_size(2 << 20)
grammar = sys.stdin.buffer.read().decode()
tokenizer = llguidance.LLTokenizer("byte")
threading.Thread(target=llguidance.LLMatcher, args=[tokenizer, grammar]).start()
"""


class GrammarChecker:
    """Any thread may use it."""

    def __init__(self, eos_ids: frozenset[int]) -> None:
        self._eos_ids = eos_ids
        self._vocabularies: dict[int, GrammarVocabulary] = {}
        self._lock = threading.Lock()
        self._fault = lru_cache(_REMEMBERED_VERDICTS)(self._find_fault)

    def check(self, grammar: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Raises ValueError with the reason."""
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"its grammar is over {MAX_GRAMMAR_CHARACTERS} characters long")
        if fault := self._fault(grammar, tokenizer, vocab_size):
            raise ValueError(fault)

    def _find_fault(self, grammar: str, tokenizer: Tokenizer, vocab_size: int) -> str | None:
        if len(grammar) > _HARMLESS_CHARACTERS and not _survives_trial(grammar):
            return (
                f"is too complex: it nests too deeply, or takes over {MAX_COMPILE_S} s to compile"
            )
        with self._lock:
            if vocab_size not in self._vocabularies:
                vocabulary = GrammarVocabulary(tokenizer, vocab_size, self._eos_ids)
                self._vocabularies[vocab_size] = vocabulary
        try:
            matcher = self._vocabularies[vocab_size].compile(grammar)
        except ValueError as error:
            return str(error)
        # llguidance works lazily, so some grammars compile and then fail at their first token.
        matcher.compute_bitmask()
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            return f"no text can match it, or it is too complex ({reason})"
        return None


def _survives_trial(grammar: str) -> bool:
    # The trial's vocabulary is the bytes and a few special tokens, one of which stands for all.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    command = [sys.executable, "-P", "-c", _TRIAL]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if trial.returncode > 0:  # A grammar can end it only by a signal.
        raise RuntimeError(f"cannot try a grammar: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0
