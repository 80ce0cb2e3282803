"""A GPU worker's start-up, on meta tensors at the real dimensions."""

import random
from dataclasses import replace

import pytest
import torch

from twinserve_cli.tiers import rehearse

pytest.importorskip("psutil")

from benchmarks.gpu.models import write_config
from tests.support.local_engine import LocalEngine
from tests.triton.compiling import CompilingLauncher
from twinserve_common.settings import WorkerSettings
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart
from twinserve_engine.devices.cpu import CpuDevice
from twinserve_engine.devices.cuda import CudaDevice
from twinserve_engine.devices.interface import Download
from twinserve_engine.loading import load_model
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.launcher import H100


class MetaGpu(CpuDevice):
    defaults = replace(CudaDevice.defaults, memory_fraction=1)

    def __init__(self):
        self.held = 0
        self.launcher = CompilingLauncher(H100)
        super().__init__(TritonKernels(torch.device("meta"), torch.bfloat16, self.launcher))
        self.kernels.capture = lambda step: step() or (lambda: None)

    def free_memory(self):
        return 80 * 10**9

    def memory_held(self):
        return self.held

    def download(self, tensor):
        return Download(torch.zeros(tensor.shape, dtype=tensor.dtype).numpy(), self.mark())


@pytest.mark.parametrize("model", ["ling-3.0-tiny", "qwen3-30b-a3b"])
def test_no_request_needs_a_kernel_that_start_up_did_not_compile(tmp_path, model):
    """The steps also run on meta tensors, so none reads a value back."""
    write_config(model, tmp_path, layers=4 if "ling" in model else 2)
    device, rng = MetaGpu(), random.Random(0)
    engine = LocalEngine(
        tmp_path,
        device,
        load_format="dummy",
        max_running_requests=48,
        cuda_graph_max_bs=16,
        chunked_prefill_size=3000,
    )
    compiled = set(device.launcher.variants)
    for lengths in [[40_000], [2] * 48, *([rng.randrange(2, 2**n)] * 2 for n in range(2, 13))]:
        for length in lengths:
            engine.submit([5] * length, 2)
        engine.finish()
    pool = engine.loaded.pool
    lease = Lease("test", 1, list(range(1, 30)))
    for part in KvPart(0, 1), KvPart(3, 256), KvPart(17, 33):
        pool.write(lease, part, pool.read(lease, part))
    assert set(device.launcher.variants) == compiled


def test_the_pool_takes_the_memory_that_the_rehearsal_leaves(tmp_path):

    write_config("ling-3.0-tiny", tmp_path, layers=4)
    device = MetaGpu()
    sizes = {"max_running_requests": 4, "chunked_prefill_size": 2}
    settings = WorkerSettings(str(tmp_path), load_format="dummy", **sizes)

    def watched_rehearsal(scratch):
        rehearse("embedded", settings, scratch)
        device.held = device.free_memory() - 10**8

    loaded = load_model(settings, rehearse=watched_rehearsal, device=device)
    layout, capacity = loaded.pool.layout, loaded.capacity
    page_bytes = PAGE_SIZE * layout.token_bytes
    pool_bytes = (capacity.slots + 1) * layout.slot_bytes + (capacity.pages + 1) * page_bytes
    assert 10**8 - page_bytes < pool_bytes <= 10**8
