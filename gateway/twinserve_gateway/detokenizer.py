"""Turns tokens into text as they arrive."""

import codecs

from twinserve_common.tokenizer.base import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character, so the pieces join to the whole text."""

    def __init__(self, tokenizer: Tokenizer | None, *, starts_text: bool) -> None:
        """`starts_text` is false when the tokens continue a prompt's text."""
        self.has_text = tokenizer is not None
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = starts_text and tokenizer is not None and tokenizer.adds_leading_space

    def add(self, token_id: int) -> str:
        if self._tokenizer is None or token_id in self._tokenizer.special_ids:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id) or b"")
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
