"""What a prefill worker probably has cached: the prompts that this gateway last sent it."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

BLOCK_TOKENS = 64
_MOST_BLOCKS = 1 << 14


class SentPrefixes:
    def __init__(self) -> None:
        self._digests: OrderedDict[bytes, None] = OrderedDict()  # Oldest first.

    def known_tokens(self, digests: Sequence[bytes]) -> int:
        return BLOCK_TOKENS * sum(1 for _ in takewhile(self._digests.__contains__, digests))

    def add(self, digests: Sequence[bytes], cache_tokens: int) -> None:
        """Forgets the end of a prompt before its start, as the worker does."""
        for digest in reversed(digests):
            self._digests[digest] = None
            self._digests.move_to_end(digest)
        while len(self._digests) > min(cache_tokens // BLOCK_TOKENS, _MOST_BLOCKS):
            self._digests.popitem(last=False)
