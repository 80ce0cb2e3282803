"""Whole models on the Triton back end: on a GPU if there is one, and else interpreted."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from benchmarks.gpu.models import write_config
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import VOCAB, build, edit_config, oracle_logprobs, random_prompt
from tests.triton.recording import RecordingKernels
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart, StatePart
from twinserve_engine.devices.cuda import CudaDevice
from twinserve_kernels.triton.backend import TritonKernels

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
# The interpreter's time goes by layers, heads and the hidden size.
SMALL = {
    "bailing_hybrid": {
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "layer_group_size": 2,
        "expert_swiglu_limit_list": [0, 0.5, 0],
        "share_expert_swiglu_limit_list": [0, 0, 0.5],
    },
    "glm5_next": {
        "num_hidden_layers": 2,
        "linear_num_heads": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "layer_types": ["indexed_attention", "linear_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "hc_sinkhorn_iters": 2,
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
    model = build(family, hidden_size=24, **SMALL[family])
    model.save_pretrained(folder)
    return model


def open_engine(folder, device, **settings):
    settings = {"chunked_prefill_size": 18, "max_total_tokens": 256} | settings
    return LocalEngine(folder, device, max_running_requests=4, **settings)


def triton_device():
    if torch.cuda.is_available():
        return CudaDevice(0, torch.float32)
    return cpu_device(TritonKernels(torch.device("cpu"), torch.float32))


def cpu_device(kernels):
    from twinserve_engine.devices.cpu import CpuDevice  # A GPU machine need not have psutil.

    return CpuDevice(kernels)


@pytest.mark.parametrize(
    ("family", "kv"),
    [
        ("bailing_hybrid", "auto"),
        ("glm5_next", "fp8"),
        ("kimi_linear", "fp8"),
        ("qwen3_moe", "auto"),
    ],
)
def test_a_model_matches_transformers(tmp_path, monkeypatch, family, kv):
    # Where fla is installed, transformers would hand it CPU tensors.
    monkeypatch.setitem(sys.modules, "fla", None)
    model = save_small(family, tmp_path)
    engine = open_engine(tmp_path, triton_device(), kv_cache_dtype=kv)
    prompts = [random_prompt(24), [7]]
    replies = [engine.submit(prompt, 3, temperature=1.0, top_p=0.9) for prompt in prompts]
    engine.finish()
    for prompt, tokens in zip(prompts, replies, strict=True):
        ids = [token.token_id for token in tokens]
        expected = oracle_logprobs(model, prompt, ids, kv)[range(3), ids]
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
def open_hybrid(tmp_path_factory):
    """Opens an engine on the least model that has KDA, MLA, an MLP and experts."""
    folder = tmp_path_factory.mktemp("hybrid")
    write_config("ling-3.0-tiny", folder, toy=True)
    routing = {"num_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    edit_config(folder, vocab_size=VOCAB, hidden_size=8, **routing)
    return partial(open_engine, folder, load_format="dummy")


@pytest.fixture(scope="module")
def eager_results(open_hybrid):
    return serve_a_changing_batch(open_hybrid(triton_device()))


@interpreted
def test_recorded_steps_replay_to_the_eager_results(open_hybrid, eager_results):
    assert serve_a_changing_batch(open_hybrid(cpu_device(RecordingKernels()))) == eager_results


@interpreted
def test_a_value_frozen_at_capture_is_caught(open_hybrid, eager_results, monkeypatch):
    embed = RecordingKernels.embed

    def embed_host_copy(self, table, scale, batch):
        frozen = torch.tensor(batch.token_ids.tolist(), dtype=torch.int32)
        return embed(self, table, scale, replace(batch, token_ids=frozen))

    monkeypatch.setattr(RecordingKernels, "embed", embed_host_copy)
    engine = open_hybrid(cpu_device(RecordingKernels()), cuda_graph_max_bs=1)
    (token,) = engine.generate(random_prompt(15), 1)
    assert token.logprob != pytest.approx(eager_results[0][1], abs=1e-3)


def test_pad_rows_touch_no_live_page_or_slot(open_hybrid):
    engine = open_hybrid(triton_device())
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


@pytest.mark.gpu
def test_graphs_match_eager_steps_in_bf16_at_real_dimensions(tmp_path):
    write_config("ling-3.0-tiny", tmp_path, layers=4)
    engines = [
        open_engine(tmp_path, CudaDevice(0, torch.bfloat16), load_format="dummy", **settings)
        for settings in ({}, {"cuda_graph_max_bs": 1})
    ]
    captured, launched = map(serve_a_changing_batch, engines)
    assert captured == launched


def test_a_cache_survives_the_trip_through_host_buffers(open_hybrid):
    engine = open_hybrid(triton_device())
    device, pool = engine.loaded.device, engine.loaded.pool
    source, target = Lease("test", 1, [4, 2, 6]), Lease("test", 2, [1, 5, 3])
    for part in KvPart(5, 30), StatePart(0):
        data = torch.randn(pool.layout.part_bytes(part) // 4).numpy().tobytes()
        pool.write(source, part, device.upload_staged(device.stage(data)))
        download = device.download(pool.read(source, part))
        download.marker.wait()
        pool.write(target, part, device.upload_staged(device.stage(download.array.tobytes())))
        assert pool.read(target, part).cpu().numpy().tobytes() == data
