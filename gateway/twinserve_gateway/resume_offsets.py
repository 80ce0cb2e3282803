"""Where later prompts will part from a chat's, so that a hybrid model can save its state there."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from twinserve_common.tokenizer.base import Tokenizer

# Private-use characters, which no real message starts with.
_OTHER_QUESTION = {"role": "user", "content": "\ue000"}
_OTHER_ANSWER = {"role": "assistant", "content": "\ue001"}


def find_resume_offsets(
    tokenizer: Tokenizer,
    render: Callable[[list[dict[str, Any]]], str],
    messages: list[dict[str, Any]],
    text: str,
    tokens: int,
) -> list[int]:
    """For another chat with this system prompt, and for this chat's next turn.

    The template is asked, since it may drop an opened <think> or earlier reasoning from history.
    """
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    offsets = []
    for later in [*system, _OTHER_QUESTION], [*messages, _OTHER_ANSWER, _OTHER_QUESTION]:
        with suppress(ValueError):  # The template may refuse a conversation that nobody sent.
            shared = _shared_length(text, render(later))
            # Counted from the nearer end. A token that spans the parting counts as after it.
            if shared < len(text) / 2:
                offset = len(tokenizer.encode(text[:shared], add_special_tokens=False)) - 1
            else:
                offset = tokens - len(tokenizer.encode(text[shared:], add_special_tokens=False))
            offsets.append(max(0, offset))
    return offsets


def _shared_length(first: str, second: str) -> int:
    lengths = range(1, len(first) + 1)
    return bisect_left(lengths, True, key=lambda length: not second.startswith(first[:length]))
