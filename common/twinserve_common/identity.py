"""Tells models apart, so that no request is ever split between two of them."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from twinserve_common.model_files import read_json

# Raise it with any change to worker.proto or a frame's layout that an older peer would misread.
WIRE_VERSION = 1
_SAVING_NOTES = "_name_or_path", "transformers_version"
_SAMPLE_BYTES = 1024


def model_names(model: str, served_model_name: str | None) -> frozenset[str]:
    """A gateway takes the workers that share one of these with it."""
    source = str(Path(model).resolve()) if Path(model).is_dir() else model
    return frozenset({source, served_model_name or source})


def config_digest(folder: Path) -> str:
    """As much of a model as a gateway, which has no weights, can check."""
    config = read_json(folder / "config.json")
    return _digest(WIRE_VERSION, {k: v for k, v in config.items() if k not in _SAVING_NOTES})


def fingerprint(folder: Path, shards: Sequence[Path], dtypes: Sequence[str]) -> str:
    """Equal for workers that can continue each other's requests, whatever their ranks."""
    samples = dict(sample for shard in shards for sample in _sample_tensors(shard))
    return _digest(config_digest(folder), dtypes, samples)


def _sample_tensors(shard: Path) -> Iterator[tuple[str, str]]:
    """From the middle of every tensor, since a fine-tune may change only a few of them."""
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            size = min(_SAMPLE_BYTES, end - start)
            sample = os.pread(file.fileno(), size, file.tell() + (start + end - size) // 2)
            yield name, hashlib.sha256(sample).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
