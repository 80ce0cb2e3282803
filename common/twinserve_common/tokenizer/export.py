"""A program that prints, as JSON, the tokenizer that transformers builds from a folder.

That is not always what tokenizer.json says, because transformers' classes replace parts of the
pipeline. AutoTokenizer imports torch wherever it is installed, which costs seconds and 200 MB
for good. So it runs in this short-lived process, where torch can be hidden from it.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from twinserve_common.model_files import read_json, read_text

_SOURCE_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def source_files(folder: Path) -> list[Path]:
    """All that the export depends on."""
    return [folder / name for name in _SOURCE_FILES if (folder / name).is_file()]


def export(folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as clean_folder:
        _copy_as_plain_utf8(folder, Path(clean_folder))
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(clean_folder, trust_remote_code=False)
    # transformers 5 ignores this setting beside a tokenizer.json, and DeepSeek states it only here.
    config = folder / "tokenizer_config.json"
    if config.is_file() and read_json(config).get("add_bos_token") and not tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return {
        "pipeline": tokenizer.backend_tokenizer.to_str(),
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        "named_tokens": tokenizer.special_tokens_map,
        "eos_id": tokenizer.eos_token_id,
    }


def _copy_as_plain_utf8(source: Path, target: Path) -> None:
    for path in source_files(source):
        if path.name == "tokenizer.model":
            (target / path.name).write_bytes(path.read_bytes())
        else:
            if path.suffix == ".json":
                read_json(path)  # Unlike transformers, this names the file that is broken.
            (target / path.name).write_text(read_text(path), "utf-8")


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(export(Path(sys.argv[1]))))
    except Exception as error:  # tokenizers raises plain Exception.
        sys.exit(" ".join(str(error).split()) or repr(error))
