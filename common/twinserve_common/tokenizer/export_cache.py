"""Runs the export program, which takes seconds, once for each tokenizer on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twinserve_common.errors import StartupError
from twinserve_common.tokenizer import export


def cached_export(folder: Path) -> dict[str, Any]:
    """A cache that is damaged or cannot be written costs only time."""
    path = _cache_path(folder)
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    exported = _run_export(folder)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            (draft := Path(drafts, path.name)).write_bytes(exported)
            draft.replace(path)
    return json.loads(exported)


def _cache_path(folder: Path) -> Path:
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
    for path in Path(export.__file__), *export.source_files(folder):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "twinserve", f"tokenizer-{digest.hexdigest()[:32]}.json")


def _run_export(folder: Path) -> bytes:
    # -P keeps the working directory, which may be a checkpoint, off the import path.
    command = [sys.executable, "-P", "-m", export.__name__, str(folder)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode != 0:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"cannot load the tokenizer in {folder}: {reason or 'interrupted'}")
    return result.stdout.splitlines()[-1]
