"""Fused entries in a gloo world.

The symmetric-memory kernel runs under Triton's interpreter, in all processes at once, on files that
they all map.
"""

import itertools
import math
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.ranks.test_layouts import TOLERANCE
from tests.ranks.worlds import run_world, with_engine
from tests.support.local_engine import LocalEngine
from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism
from twinserve_engine import loading
from twinserve_engine.boundaries import forward
from twinserve_engine.boundaries.fused import SymmetricMemoryEntry
from twinserve_engine.ranks import communicator
from twinserve_kernels.parameters import Norm

pytest.importorskip("triton")


class MappedFiles:
    """Stands in for torch's symmetric memory. New buffers hold garbage, as they may there."""

    def __init__(self, folder):
        self._names = (f"{folder}/{number}" for number in itertools.count())

    def empty(self, shape, dtype, device):
        self._name = next(self._names)
        return _map(f"{self._name}-{dist.get_rank()}", shape, dtype).fill_(dist.get_rank() + 7)

    def rendezvous(self, tensor, group):
        name, members = self._name, dist.get_process_group_ranks(group)
        dist.barrier(group)
        return SimpleNamespace(
            rank=group.rank(),
            world_size=group.size(),
            barrier=lambda: dist.barrier(group),
            get_remote_tensor=lambda peer, *form: _map(f"{name}-{members[peer]}", *form),
        )


def _map(path, shape, dtype):
    return torch.from_file(path, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


class Limited:
    """An entry that takes few rows, and logs each question and call."""

    def __init__(self, entry, most_rows, log):
        self._entry, self._most_rows, self._log = entry, most_rows, log

    def takes(self, x):
        self._log.append(f"{len(x)} rows: ask {self._most_rows}")
        return len(x) <= self._most_rows and self._entry.takes(x)

    def __call__(self, residual, x, scale, norm):
        self._log.append(f"{len(x)} rows: run {self._most_rows}")
        return self._entry(residual, x, scale, norm)


def serve_steps_of_1_2_and_9_rows(engine):
    tokens = engine.generate([5, 6, 7], 2) + engine.generate(list(range(10)), 1)
    return [token.logprob for token in tokens]


def errors_of_calls_back_to_back(entry, width):
    """One rank is slow to read, so the other runs ahead as far as the protocol lets it."""
    from triton.runtime.interpreter import interpreter_builder

    load = interpreter_builder.create_masked_load

    def slow_load(*args):
        time.sleep(0.05 * dist.get_rank())
        return load(*args)

    generator, errors = torch.Generator().manual_seed(0), []
    norm = Norm(torch.rand(width, generator=generator), 1e-5)
    with mock.patch.object(interpreter_builder, "create_masked_load", slow_load):
        for rows in 1, 1, 3, 1, 2, 2:
            residual, *parts = torch.randn(3, rows, width + 8, generator=generator)[..., :width]
            total = residual + 0.5 * sum(parts)
            out = entry(residual, parts[dist.get_rank()], 0.5, norm)
            expected = torch.nn.functional.rms_norm(total, [width], norm.weight, norm.eps)
            errors += [(residual - total).abs().max(), (out - expected).abs().max()]
    worst = torch.stack(errors)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.tolist()


def run_fused(folder, buffers):
    log, made = [], []

    def open_entries(model, ranks):
        made.append((entry := SymmetricMemoryEntry(model, ranks), model.config.hidden_size))
        return [Limited(entry, 1, log), Limited(entry, 2, log)]

    with (
        mock.patch.object(communicator, "symmetric_memory", MappedFiles(buffers)),
        mock.patch.object(loading, "require_nvidia"),
        mock.patch.object(forward, "open_fused_entries", open_entries),
    ):
        scenario = serve_steps_of_1_2_and_9_rows
        logprobs = with_engine(folder, {}, scenario, enable_fused_all_reduce=True)
    return {"logprobs": logprobs, "log": log, "errors": errors_of_calls_back_to_back(*made[0])}


@pytest.fixture(scope="module")
def fused(tiny, tmp_path_factory):
    with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
        return run_world(2, run_fused, tiny("granitemoe")[1], tmp_path_factory.mktemp("buffers"))


def test_entries_are_tried_in_order_and_the_unfused_path_follows(tiny, fused):
    for rows, boundary in [
        (1, ["ask 1", "run 1"]),
        (2, ["ask 1", "ask 2", "run 2"]),
        (9, ["ask 1", "ask 2"]),
    ]:
        events = [line.split(": ")[1] for line in fused["log"] if line.startswith(f"{rows} rows")]
        assert events and events == boundary * (len(events) // len(boundary))
    on_one_rank = serve_steps_of_1_2_and_9_rows(LocalEngine(tiny("granitemoe")[1]))
    assert np.abs(np.subtract(fused["logprobs"], on_one_rank)).max() < TOLERANCE


def test_a_rank_that_runs_ahead_overwrites_nothing_unread(fused):
    assert np.max(fused["errors"]) < 1e-5


@pytest.mark.parametrize(("ranks", "message"), [(1, "cannot apply"), (2, "needs NVIDIA GPUs")])
def test_the_flag_is_refused_before_the_weights_are_looked_for(editable, ranks, message):
    _, folder = editable("granitemoe")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder, enable_fused_all_reduce=True, parallelism=Parallelism(tp_size=ranks))
