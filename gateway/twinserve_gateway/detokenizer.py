"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Container

from twinserve_common.tokenizer.base import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character, so the pieces join to the whole text."""

    def __init__(
        self, tokenizer: Tokenizer | None, *, starts_text: bool, shown_ids: Container[int] = ()
    ) -> None:
        """`starts_text` is false when the tokens continue a prompt's text.

        Special tokens add nothing, except those in `shown_ids`.
        """
        self._shown_ids = shown_ids
        self.has_text = tokenizer is not None
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = starts_text and tokenizer is not None and tokenizer.adds_leading_space

    def add(self, token_id: int) -> str:
        if self._tokenizer is None:
            return ""
        if token_id in self._tokenizer.special_ids and token_id not in self._shown_ids:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id) or b"")
        if self._drop_space and text and token_id not in self._tokenizer.special_ids:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)


def spell(tokenizer: Tokenizer | None, token_ids: list[int]) -> list[str]:
    """What each token adds to a text that they start, special tokens too."""
    shown_ids = tokenizer.special_ids if tokenizer else ()
    detokenizer = Detokenizer(tokenizer, starts_text=True, shown_ids=shown_ids)
    pieces = [detokenizer.add(token_id) for token_id in token_ids]
    if pieces:
        pieces[-1] += detokenizer.finish()
    return pieces


def whole_text(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """What `spell` gives, joined. Raises ValueError for an id with no token."""
    spellings = []
    for token_id in token_ids:
        if (spelling := tokenizer.token_bytes(token_id)) is None:
            raise ValueError(f"token id {token_id} is outside the tokenizer's vocabulary")
        spellings.append(spelling)
    if tokenizer.adds_leading_space:
        return "".join(spell(tokenizer, token_ids))
    return b"".join(spellings).decode(errors="replace")
