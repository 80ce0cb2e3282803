"""Kimi's tiktoken.model. Its checkpoints keep the split pattern in code, so it is stated here."""

import base64
import re
from pathlib import Path
from typing import Any

import tiktoken

from twinserve_common.errors import StartupError
from twinserve_common.model_files import read_json, read_text
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_common.tokenizer.chat_template import ChatTemplate

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT_PATTERN = "|".join(
    (
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r"[ ]?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)
# This many ids follow the ordinary tokens, whether or not the config names them.
_ADDED_TOKEN_COUNT = 256


class KimiTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        ranks = _read_ranks(folder / "tiktoken.model")
        config = read_json(folder / "tokenizer_config.json")
        entries = {
            token_id: {"content": f"<|reserved_token_{token_id}|>", "special": True}
            for token_id in range(len(ranks), len(ranks) + _ADDED_TOKEN_COUNT)
        } | {int(key): entry for key, entry in config.get("added_tokens_decoder", {}).items()}
        added = {token_id: str(entry["content"]) for token_id, entry in entries.items()}
        self._added_ids = {spelling: token_id for token_id, spelling in added.items()}
        named_tokens = _named_tokens(config)
        source = _read_template(folder) or config.get("chat_template")
        super().__init__(
            added_tokens=added,
            special_ids=(token_id for token_id, entry in entries.items() if entry.get("special")),
            eos_id=self._added_ids.get(named_tokens.get("eos_token", "")),
            named_tokens=named_tokens,
            chat_template=ChatTemplate(source, named_tokens) if source else None,
        )
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self._added_ids
        )
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_token = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        token_ids = []
        for index, piece in enumerate(self._added_token.split(text)):
            if index % 2:
                token_ids.append(self._added_ids[piece])
            else:
                plain = piece.replace(self._breaker, "")
                token_ids += self._encoding.encode(plain, disallowed_special=())
        return token_ids

    def token_bytes(self, token_id: int) -> bytes | None:
        try:
            return self._encoding.decode_single_token_bytes(token_id)
        except KeyError:
            return None


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        rows = [line.split() for line in read_text(path).splitlines() if line]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError as error:
        raise StartupError(f"{path} is not a tiktoken vocabulary: {error}") from error
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise StartupError(f"{path} is incomplete: some bytes or ranks have no token")
    return ranks


def _read_template(folder: Path) -> str | None:
    path = folder / "chat_template.jinja"
    return read_text(path) if path.is_file() else None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        if (token := config.get(name))
    }
