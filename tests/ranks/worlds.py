"""Runs a function on every rank of a real gloo world, each rank a process."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.local_engine import LocalEngine
from twinserve_common.settings import Parallelism


def run_world(size, function, *arguments):
    """Returns what rank 0 does. Arguments and the result travel as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        call = json.dumps([f"{function.__module__}:{function.__name__}", arguments], default=str)
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, folder, str(size), str(rank), call],
                cwd=Path(__file__).parents[2],
                env=os.environ
                | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            )
            for rank in range(size)
        ]
        try:
            assert [rank.wait(600) for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()
        return json.loads(Path(folder, "result").read_text())


def with_engine(folder, layout, scenario, while_serving=None, **settings):
    """Inside a world: rank 0 returns `scenario(engine)` while the other ranks follow.

    Every rank is inside the context manager `while_serving` meanwhile.
    """
    size, rank = dist.get_world_size(), dist.get_rank()
    parallelism = Parallelism(tp_size=size, **layout)
    engine = LocalEngine(folder, parallelism=parallelism, rank=rank, local_count=size, **settings)
    with while_serving or nullcontext():
        if rank:
            return engine.loaded.world.follow()
        result = scenario(engine)
    engine.loaded.world.dismiss()
    return result


def _run_rank(folder, size, rank, call):
    torch.set_num_threads(1)
    # Any collective that would pickle now fails.
    mock.patch.multiple(dist.distributed_c10d, _pickler=None, _unpickler=None).start()
    dist.init_process_group("gloo", f"file://{folder}/ranks", world_size=int(size), rank=int(rank))
    name, arguments = json.loads(call)
    result = pkgutil.resolve_name(name)(*arguments)
    if rank == "0":
        Path(folder, "result").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
