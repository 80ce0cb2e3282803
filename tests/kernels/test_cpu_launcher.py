"""Capture and replay, the memory behind them, and the life of the pool's threads."""

import math
import subprocess
import sys
import threading

import pytest
import torch

from tests.kernels import inputs, mixers
from twinserve_kernels.cpu.backend import CpuKernels
from twinserve_kernels.cpu.launcher import MetaLauncher
from twinserve_kernels.cpu.memory import Arena
from twinserve_kernels.cpu.target import usable_cores
from twinserve_kernels.parameters import RouterParameters

BUCKET, HIDDEN, VOCABULARY = 4, 24, 50


class Model:
    """Every operation once."""

    def __init__(self, kernels):
        self.kernels, self.table = kernels, inputs.page_table(kernels, BUCKET, 16)
        self.mixers = [kind(kernels) for kind in (mixers.Gqa, mixers.Mla, mixers.Kda)]
        self.embedding = kernels.pack_matrix(inputs.weight(VOCABULARY, HIDDEN))
        self.ups = [kernels.pack_matrix(inputs.weight(m.width, HIDDEN)) for m in self.mixers]
        self.gate = kernels.pack_matrix(inputs.weight(4, HIDDEN))
        self.shared = kernels.pack_mlp(inputs.gated_weights(HIDDEN, 20))
        self.routed = kernels.pack_experts(4, lambda _: inputs.gated_weights(HIDDEN, 20))
        self.norm = inputs.norm(kernels, HIDDEN)
        self.logits = inputs.floats(kernels, torch.zeros(BUCKET, VOCABULARY))
        self.rows = inputs.sampling_rows(kernels, BUCKET, temperature=1.0, top_p=0.9)
        self.reset()

    def reset(self):
        for mixer in self.mixers:
            mixer.reset(self.table)

    def step(self, batch):
        kernels = self.kernels
        residual = kernels.embed(self.embedding, 3.0, batch)
        x = kernels.norm(residual, self.norm, batch)
        for mixer, up in zip(self.mixers, self.ups, strict=True):
            update = mixer(kernels.linear(x, up, batch), batch)[:, :HIDDEN]
            x = kernels.add_norm(residual, update, 1.0, self.norm, batch)
        choices = kernels.route(x, self.gate, RouterParameters(2, True, 1.0, None, 1, 1), batch)
        addend = kernels.mlp(x, self.shared, math.inf, batch)
        x = kernels.experts(x, self.routed, *choices, math.inf, addend, batch)
        kernels.linear(x, self.embedding, batch, out=self.logits)
        kernels.sample(self.logits, self.rows, batch)


def test_a_replay_follows_its_buffers_and_skips_pad_rows(cpu_kernels):
    model = Model(cpu_kernels)
    steps = [{1: 0}, {2: 0, 1: 1, 3: 0, 4: 0}, {3: 1, 1: 2}, {}, {4: 1, 2: 1, 1: 3}]
    batches = [inputs.decode_batch(cpu_kernels, step, model.table, BUCKET) for step in steps]

    def outcome(run):
        model.logits.fill_(torch.nan)
        model.rows.token_ids.fill_(-1)
        run()
        return model.logits.clone(), model.rows.token_ids.clone()

    expected = [outcome(lambda batch=batch: model.step(batch)) for batch in batches]
    model.reset()
    fixed = inputs.decode_batch(cpu_kernels, {}, model.table, BUCKET)
    replay = cpu_kernels.capture(lambda: model.step(fixed))
    for step, batch, eager in zip(steps, batches, expected, strict=True):
        for name in ("token_ids", "positions", "row_slots", "live_rows"):
            getattr(fixed, name).copy_(getattr(batch, name))
        logits, token_ids = replayed = outcome(replay)
        torch.testing.assert_close(replayed, eager, rtol=0, atol=0, equal_nan=True)
        assert logits[: len(step)].isfinite().all()
        assert logits[len(step) :].isnan().all() and (token_ids[len(step) :] == -1).all()


def test_a_failed_capture_leaves_launches_eager(cpu_kernels):
    with pytest.raises(ZeroDivisionError):
        cpu_kernels.capture(lambda: 1 / 0)
    model = Model(cpu_kernels)
    model.step(inputs.decode_batch(cpu_kernels, {1: 0}, model.table, BUCKET))
    assert model.rows.token_ids[0] >= 0


def test_everything_runs_on_meta_tensors():
    launcher = MetaLauncher()
    model = Model(CpuKernels(launcher=launcher))
    model.step(inputs.decode_batch(model.kernels, {1: 0}, model.table, BUCKET))
    assert model.logits.is_meta and launcher.launched[-1] == "twinserve_sample"


def test_the_arena_reuses_memory_only_after_the_last_view_is_gone():
    arena = Arena()
    view = arena.empty((4, 100), torch.float32)[:, :3]
    address, other = view.data_ptr(), arena.empty((4, 100), torch.float32)
    assert other.data_ptr() != address
    del view
    assert arena.empty((3, 100), torch.int32).data_ptr() == address


def test_threads_end_with_their_back_end():
    before = set(threading.enumerate())
    kernels = CpuKernels(threads=3)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del kernels
    for helper in helpers:
        helper.join(timeout=30)
        assert not helper.is_alive()


def test_the_interpreter_exits_cleanly_in_the_middle_of_a_launch(cpu_kernels):
    script = """
import threading, torch
from twinserve_kernels.cpu.backend import CpuKernels

kernels, weight, started = CpuKernels(threads=3), torch.ones(2048, 2048), threading.Event()
kept = []
replay = kernels.capture(lambda: kept.append(kernels.pack_matrix(weight)))

def work():
    while True:
        replay()
        started.set()

threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    "files, limited",
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, files, limited):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (1 if limited else unlimited)
