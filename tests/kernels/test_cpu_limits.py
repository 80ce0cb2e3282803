"""The CPU kernels at the ends of their ranges."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tests.kernels import inputs
from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.launcher import Grid, Launcher
from twinserve_kernels.cpu.pointers import Floats, Halves
from twinserve_kernels.cpu.simd import LANES, emit_load, emit_store, emit_widen_fp16


@pytest.fixture(scope="module")
def every_fp16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    return values[values.isfinite()].view(-1, 64)


def test_fp16_weights_stay_narrow_and_lose_nothing(cpu_kernels, every_fp16):
    packed, rows = cpu_kernels.pack_matrix(every_fp16.T), len(every_fp16)
    assert packed.data.nbytes == every_fp16.nbytes
    products = cpu_kernels.linear(torch.eye(rows), packed, inputs.plain_batch(cpu_kernels, rows))
    assert torch.equal(products, every_fp16.float())
    embedded = cpu_kernels.embed(packed, 1.0, inputs.with_tokens(cpu_kernels, list(range(64))))
    assert torch.equal(embedded, every_fp16.T.float())


def test_fp16_is_widened_exactly_without_the_instruction(every_fp16, monkeypatch, tmp_path):
    @intrinsic
    def widen_vector(_, source, target):
        def emit(context, builder, signature, args):
            bits = emit_load(builder, args[0], ir.VectorType(ir.IntType(16), LANES))
            emit_store(builder, args[1], emit_widen_fp16(builder, bits, in_hardware=False))

        return types.void(source, target), emit

    @Kernel
    def widen(task: int, source: Halves, target: Floats) -> None:
        widen_vector(source + task * LANES, target + task * LANES)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    out = torch.empty(every_fp16.shape)
    Launcher([widen], threads=1).launch(widen, Grid(out.numel() // LANES), every_fp16, out)
    assert torch.equal(out, every_fp16.float())


def test_a_large_vocabulary_where_threads_get_small_stacks(cpu_kernels):
    script = """
import threading, torch
from concurrent.futures import ThreadPoolExecutor
from tests.kernels import inputs
from twinserve_kernels.cpu.backend import CpuKernels

threading.stack_size(1 << 20)
kernels, logits = CpuKernels(threads=3), torch.randn(12, 262_144)
rows, batch = inputs.sampling_rows(kernels, 12), inputs.plain_batch(kernels, 12)
ThreadPoolExecutor().submit(kernels.sample, logits, rows, batch).result()
assert rows.token_ids.tolist() == logits.argmax(1).tolist()
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True, timeout=120)
