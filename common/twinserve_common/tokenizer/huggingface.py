"""Tokenizers that transformers knows, run by the `tokenizers` library."""

import re
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers

from twinserve_common.tokenizer.base import Tokenizer
from twinserve_common.tokenizer.chat_template import ChatTemplate
from twinserve_common.tokenizer.export_cache import cached_export

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        exported = cached_export(folder)
        self._pipeline = tokenizers.Tokenizer.from_str(exported["pipeline"])
        self._pipeline.no_truncation()
        self._pipeline.no_padding()
        added = self._pipeline.get_added_tokens_decoder()
        source = exported["chat_template"]
        super().__init__(
            added_tokens={token_id: token.content for token_id, token in added.items()},
            special_ids=(token_id for token_id, token in added.items() if token.special),
            eos_id=exported["eos_id"],
            named_tokens=exported["named_tokens"],
            chat_template=ChatTemplate(source, exported["named_tokens"]) if source else None,
        )
        self._drop_breakers_after_matching(list(added.values()))

        self._is_byte_level = isinstance(self._pipeline.decoder, decoders.ByteLevel)
        self._byte_of_character = _byte_level_alphabet()
        self._token_bytes: dict[int, bytes] = {
            token_id: token.content.encode() for token_id, token in added.items()
        }
        self._word = self.encode("a", add_special_tokens=False)
        spelled = b"".join(self.token_bytes(token_id) or b"" for token_id in self._word)
        self.adds_leading_space = spelled == b" a"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, and skips the offsets.
        (encoding,) = self._pipeline.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return encoding.ids

    def token_bytes(self, token_id: int) -> bytes | None:
        spelling = self._token_bytes.get(token_id)
        if spelling is None and (spelling := self._spell(token_id)) is not None:
            self._token_bytes[token_id] = spelling
        return spelling

    def _spell(self, token_id: int) -> bytes | None:
        token = self._pipeline.id_to_token(token_id)
        if token is None:
            return None
        if self._is_byte_level:
            return b"".join(self._byte_of_character.get(c) or c.encode() for c in token)
        if fallback := _BYTE_FALLBACK.fullmatch(token):
            return bytes.fromhex(fallback[1])
        # A decoder treats the start of a text differently, so the token goes after a word.
        word = self._pipeline.decode(self._word)
        return self._pipeline.decode([*self._word, token_id]).removeprefix(word).encode()

    def _drop_breakers_after_matching(self, added_tokens: list[tokenizers.AddedToken]) -> None:
        """The normalizer drops them, so control tokens must be matched before it runs."""
        steps = [normalizers.Replace(self._breaker, ""), self._pipeline.normalizer]
        self._pipeline.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._pipeline.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    special=token.special,
                    normalized=False,
                )
                for token in added_tokens
                if token.normalized and token.content in self._control_tokens
            ]
        )


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): bytes([byte]) for byte in visible} | {
        chr(256 + index): bytes([byte]) for index, byte in enumerate(others)
    }
