"""Whole models on the Triton back end: on a GPU if there is one, and else interpreted."""

import random
from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.gpu.models import write_config
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import build, oracle_logprobs, random_prompt
from tests.triton.compiling import CompilingLauncher
from tests.triton.recording import RecordingKernels
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart, StatePart
from twinserve_engine.devices.cpu import CpuDevice
from twinserve_engine.devices.cuda import CudaDevice
from twinserve_engine.devices.interface import Download
from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.launcher import H100

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
# The interpreter's time goes by layers and heads.
SMALL = {
    "bailing_hybrid": {
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "layer_group_size": 2,
        "expert_swiglu_limit_list": [0, 0.5, 0],
        "share_expert_swiglu_limit_list": [0, 0, 0.5],
    },
    "kimi_linear": {
        "num_hidden_layers": 2,
        "linear_num_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "qwen3_moe": {"num_hidden_layers": 2},
}


def save_small(family, folder):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model = build(family, **SMALL[family])
    model.save_pretrained(folder)
    return model


def open_engine(folder, device, **settings):
    settings = {"chunked_prefill_size": 18, "max_total_tokens": 256} | settings
    return LocalEngine(folder, device, max_running_requests=4, **settings)


def triton_device():
    if torch.cuda.is_available():
        return CudaDevice(0, torch.float32)
    return CpuDevice(TritonKernels(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("family", SMALL)
def test_a_model_matches_transformers(tmp_path, family):
    model = save_small(family, tmp_path)
    engine, prompts = open_engine(tmp_path, triton_device()), [random_prompt(24), [7]]
    replies = [engine.submit(prompt, 3, temperature=1.0, top_p=0.9) for prompt in prompts]
    engine.finish()
    for prompt, tokens in zip(prompts, replies, strict=True):
        ids = [token.token_id for token in tokens]
        expected = oracle_logprobs(model, prompt, ids)[range(3), ids]
        assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=2e-3)


def serve_a_changing_batch(engine):
    """Batches of 1, 2, 3, 4, 3, 1 and 2 rows, with slots and pages reused."""
    arrivals = {0: (15, 4), 1: (1, 6), 2: (1, 3), 3: (1, 2), 6: (1, 1)}
    replies = []
    for turn in range(8):
        if turn in arrivals:
            length, count = arrivals[turn]
            choice = {"temperature": turn % 2, "top_k": 9, "seed": turn, "top_logprobs": 2}
            replies.append(engine.submit(random_prompt(length, turn), count, **choice))
        engine.turn()
    engine.finish()
    return [(token.token_id, token.logprob, *token.top_logprobs) for r in replies for token in r]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save_small("kimi_linear", folder)
    return folder, serve_a_changing_batch(open_engine(folder, triton_device()))


@interpreted
def test_recorded_steps_replay_to_the_eager_results(eager):
    folder, expected = eager
    assert serve_a_changing_batch(open_engine(folder, CpuDevice(RecordingKernels()))) == expected


@interpreted
def test_a_value_frozen_at_capture_is_caught(eager, monkeypatch):
    folder, expected = eager
    embed = RecordingKernels.embed

    def embed_host_copy(self, table, scale, batch):
        frozen = torch.tensor(batch.token_ids.tolist(), dtype=torch.int32)
        return embed(self, table, scale, replace(batch, token_ids=frozen))

    monkeypatch.setattr(RecordingKernels, "embed", embed_host_copy)
    engine = open_engine(folder, CpuDevice(RecordingKernels()), cuda_graph_max_bs=1)
    (token,) = engine.generate(random_prompt(15), 1)
    assert token.logprob != pytest.approx(expected[0][1], abs=1e-3)


def test_pad_rows_touch_no_live_page_or_slot(eager):
    engine = open_engine(eager[0], triton_device())
    pool = engine.loaded.pool
    for seed in range(4):
        engine.submit([3 + seed], 1 if seed == 0 else 3)
    engine.turn()  # Four rows. The next step has three, and the first row's place is padding.
    caches = [cache for layer in pool.shard.layer_caches for cache in layer]
    before = [cache.view(torch.int32).clone() for cache in caches]
    engine.turn()
    for cache, old in zip(caches, before, strict=True):
        changed = (cache.view(torch.int32) != old).flatten(1).any(1).nonzero().flatten().tolist()
        assert set(changed) - {0} == {2, 3, 4}


class MetaGpu(CpuDevice):
    defaults = replace(CudaDevice.defaults, memory_fraction=1)

    def __init__(self):
        self.launcher = CompilingLauncher(H100)
        super().__init__(TritonKernels(torch.device("meta"), torch.bfloat16, self.launcher))
        self.kernels.capture = lambda step: step() or (lambda: None)

    def free_memory(self):
        return 80 * 10**9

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


@pytest.mark.gpu
def test_graphs_match_eager_steps_in_bf16_at_real_dimensions(tmp_path):
    write_config("ling-3.0-tiny", tmp_path, layers=4)
    engines = [
        open_engine(tmp_path, CudaDevice(0, torch.bfloat16), load_format="dummy", **settings)
        for settings in ({}, {"cuda_graph_max_bs": 1})
    ]
    captured, launched = map(serve_a_changing_batch, engines)
    assert captured == launched


def test_a_cache_survives_the_trip_through_host_buffers(eager):
    engine = open_engine(eager[0], triton_device())
    device, pool = engine.loaded.device, engine.loaded.pool
    source, target = Lease("test", 1, [4, 2, 6]), Lease("test", 2, [1, 5, 3])
    for part in KvPart(5, 30), StatePart(0):
        data = torch.randn(pool.layout.part_bytes(part) // 4).numpy().tobytes()
        pool.write(source, part, device.upload_staged(device.stage(data)))
        download = device.download(pool.read(source, part))
        download.marker.wait()
        pool.write(target, part, device.upload_staged(device.stage(download.array.tobytes())))
        assert pool.read(target, part).cpu().numpy().tobytes() == data
