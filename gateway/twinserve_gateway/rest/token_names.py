"""How tokens are named in a reply's logprobs."""

from functools import cache

from twinserve_common.tokenizer.base import Tokenizer


def id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


class TokenNames:
    """For ids in the model's vocabulary, which bounds what it remembers."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.name = cache(self._name)

    def spelling(self, token_id: int) -> bytes | None:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else None

    def _name(self, token_id: int) -> str:
        if (spelling := self.spelling(token_id)) is None:
            return id_name(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
