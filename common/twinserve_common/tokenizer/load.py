"""Reads what a model's folder says about its text."""

from pathlib import Path

from twinserve_common.errors import StartupError
from twinserve_common.model_files import read_json
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_common.tokenizer.huggingface import HuggingFaceTokenizer
from twinserve_common.tokenizer.kimi import KimiTokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder holds no vocabulary."""
    try:
        if (folder / "tiktoken.model").is_file():
            return KimiTokenizer(folder)
        if any((folder / name).is_file() for name in _VOCABULARY_FILES):
            return HuggingFaceTokenizer(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot load the tokenizer in {folder}: {error!r}") from error
    return None


def read_eos_ids(folder: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every id that ends a reply. Checkpoints spread them over several places."""
    eos_ids = {tokenizer.eos_id} if tokenizer and tokenizer.eos_id is not None else set()
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(path) if path.is_file() else {}
        for section in config, config.get("text_config"):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            if value is None:
                continue
            listed = value if isinstance(value, list) else [value]
            if not all(isinstance(token_id, int) for token_id in listed):
                raise StartupError(f"eos_token_id in {path} must be a token id or a list of them")
            eos_ids.update(listed)
    return frozenset(eos_ids)
