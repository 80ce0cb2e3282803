"""A step never reads a value back from the device: on meta tensors there is none to read."""

import pytest

from tests.support.tiny_models import FAMILIES
from twinserve_common.settings import WorkerSettings
from twinserve_decode.request import DecodeRequest, TokenChoice
from twinserve_decode.runner import DecodeRunner
from twinserve_decode.scheduler import Row
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.devices.cpu import CpuDevice
from twinserve_engine.devices.interface import Download
from twinserve_engine.layers.kda import Kda
from twinserve_engine.loading import load_model
from twinserve_kernels.cpu.backend import CpuKernels
from twinserve_kernels.cpu.launcher import MetaLauncher
from twinserve_prefill.runner import PrefillRunner
from twinserve_prefill.scheduler import Chunk


class MetaDevice(CpuDevice):
    def __init__(self):
        self.launcher = MetaLauncher()
        super().__init__(CpuKernels(launcher=self.launcher))

    def download(self, tensor):
        """The one way off the device, which does not wait."""
        assert tensor.is_meta
        return Download(None, self.mark())


def prefill_step(loaded):
    first, second = Lease("test", 1, [1, 2]), Lease("test", 2, [3, 4])
    PrefillRunner(loaded).run([Chunk(1, first, 0, [5] * 20), Chunk(2, second, 17, [6] * 3)])


def decode_step(loaded):
    choice = TokenChoice(temperature=0.7, top_p=0.9, top_logprobs=3)
    request = DecodeRequest(1, [5] * 10, 10, 10, frozenset(), choice, "", print)
    rows = [Row(request, Lease("test", 1 + n, [1 + n]), 9 + n) for n in range(3)]
    DecodeRunner(loaded, largest_graph=2).launch(rows)


def load_on_meta(folder):
    return load_model(WorkerSettings(str(folder), max_running_requests=4), device=MetaDevice())


@pytest.mark.parametrize("step", [prefill_step, decode_step])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_runs_on_meta_tensors(tiny, family, step):
    loaded = load_on_meta(tiny(family)[1])
    loaded.device.launcher.launched.clear()
    step(loaded)
    assert len(loaded.device.launcher.launched) > len(loaded.model.blocks)


@pytest.mark.parametrize("step", [prefill_step, decode_step])
def test_a_planted_read_is_caught(tiny, monkeypatch, step):
    run = Kda.__call__

    def read_then_run(self, x, rows, cache):
        rows.batch.row_starts.tolist()
        return run(self, x, rows, cache)

    monkeypatch.setattr(Kda, "__call__", read_then_run)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        step(load_on_meta(tiny("kimi_linear")[1]))
