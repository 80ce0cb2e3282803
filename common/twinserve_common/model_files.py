"""Finds a model's files, in a folder or on the Hugging Face hub."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinserve_common.errors import StartupError

_METADATA = ["*.json", "*.jinja", "*.model", "*.txt"]


def fetch_metadata(model: str, revision: str | None) -> Path:
    """The folder that holds the model's config and tokenizer."""
    folder = _fetch(model, revision, _METADATA, lambda progress: None)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json")
    return folder


def fetch_weights(model: str, revision: str | None, report: Callable[[str], None]) -> list[Path]:
    """The model's safetensors shards."""
    index = fetch_metadata(model, revision) / "model.safetensors.index.json"
    names = ["model.safetensors"]
    if index.is_file():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    folder = _fetch(model, revision, names, report)
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(
                f"{model} has no {name}; weights must be safetensors "
                "(--load-format dummy serves a config alone)"
            )
    return [folder / name for name in names]


def read_text(path: Path) -> str:
    """Whatever byte-order mark and line ends an editor gave it."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _fetch(
    model: str, revision: str | None, patterns: list[str], report: Callable[[str], None]
) -> Path:
    if Path(model).is_dir():
        return Path(model)

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
    from tqdm import tqdm

    class Reporter(tqdm):
        """Several processes share the terminal, so none may draw a bar of its own."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.unit == "B" and self.total and self.n:
                report(f"downloading weights, {self.n / 1e9:.1f} of {self.total / 1e9:.1f} GB")

    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=Reporter,
            )
        )
    except HFValidationError as error:
        raise StartupError(f"{model} is neither a folder nor a name like owner/model") from error
    except GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its terms on the hub, then set HF_TOKEN"
        ) from error
    except RepositoryNotFoundError as error:
        raise StartupError(
            f"{model} is not a folder, and the hub has no such model (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub client raises its own errors, OS errors and HTTP ones.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error
