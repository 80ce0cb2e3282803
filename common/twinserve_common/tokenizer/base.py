"""What every kind of tokenizer offers."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from twinserve_common.tokenizer.chat_template import ChatTemplate

# Some vocabularies do not flag their role markers as special; the spelling gives them away.
_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_PRIVATE_USE_PLANE = 0xF0000


class Tokenizer(ABC):
    """Safe to use from several threads. Text that cannot be encoded raises ValueError."""

    # SentencePiece starts a text with a space that is not part of it.
    adds_leading_space = False

    def __init__(
        self,
        added_tokens: Mapping[int, str],
        special_ids: Iterable[int],
        eos_id: int | None,
        named_tokens: Mapping[str, str],
        chat_template: ChatTemplate | None,
    ) -> None:
        self.special_ids = frozenset(special_ids)
        self.eos_id = eos_id
        # Spellings, by names such as bos_token.
        self.named_tokens = named_tokens
        self.chat_template = chat_template
        self._control_tokens = {
            spelling
            for token_id, spelling in added_tokens.items()
            if token_id in self.special_ids or _MARKER.fullmatch(spelling)
        }
        self._control_token_start = re.compile(_first_character_of_any(self._control_tokens))
        # Splits a spelling so that it is not matched as a token. Random, so no input holds it.
        self._breaker = "".join(
            chr(_PRIVATE_USE_PLANE + secrets.randbelow(0xFFFE)) for _ in range(4)
        )

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Reads a control token's spelling as that token, and drops every breaker after that."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes | None:
        """What the token adds in the middle of a text. None for an id with no token."""

    def as_plain_text(self, text: str) -> str:
        """For `encode`, which will then find no control token in it."""
        return self._control_token_start.sub(rf"\g<0>{self._breaker}", text)

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens that spell exactly this plain text, in the middle of another."""
        lead = "\x02" * self.adds_leading_space  # Takes the space, and merges with nothing.
        token_ids = self.encode(lead + self.as_plain_text(text), add_special_tokens=False)
        return token_ids[len(self.encode(lead, add_special_tokens=False)) :]


def _first_character_of_any(spellings: Iterable[str]) -> str:
    tails: dict[str, list[str]] = {}
    for spelling in spellings:
        tails.setdefault(re.escape(spelling[0]), []).append(re.escape(spelling[1:]))
    return "|".join(f"{head}(?={'|'.join(tails[head])})" for head in tails) or "(?!)"
