"""What `twinserve plan` predicts, against what the ranks of a gloo world send, read and hold."""

import gc
import math
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from benchmarks.gpu.models import write_config
from tests.ranks.meter import Meter
from tests.ranks.test_layouts import KIMI, LING, QWEN, case
from tests.ranks.worlds import run_world, with_engine
from twinserve_cli.main import app
from twinserve_cli.plan import plan_tier
from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism, WorkerSettings
from twinserve_engine.devices.cpu import CpuDevice
from twinserve_engine.loading import load_model
from twinserve_engine.models.checkpoint import Checkpoint
from twinserve_engine.models.families import read_model_config
from twinserve_kernels.batch import PAGE_SIZE

RANKS = 4
CASES = [
    case(QWEN),
    case(KIMI, ep=2, dense=1),
    case(LING, dp=2, ep=4, reduction="ar"),
    case(KIMI, dp=2, ep=2, reduction="rs"),
    case(LING, dp=2, a2a="torch", dense=2),
    case(KIMI, dp=4, a2a="torch", reduction="rsv"),
]
# Equal requests on every replica, in a number that fills a bucket, so that nothing is padded.
REQUESTS, PROMPT = 8, 5


def settings_for(folder, layout, **settings):
    parallelism = Parallelism(tp_size=RANKS, **layout)
    return WorkerSettings(str(folder), device="cpu", parallelism=parallelism, **settings)


def from_every_rank(*numbers):
    table = torch.zeros(RANKS, len(numbers), dtype=torch.float64)
    table[dist.get_rank()] = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(table)
    return table.T.tolist()


def bytes_sent(folder, layout, prompt_length):
    def generate_one_token(engine):
        for _ in range(REQUESTS):
            engine.submit([7] * prompt_length, 1)
        engine.finish()

    meter = Meter()
    with_engine(folder, layout, generate_one_token, while_serving=meter)
    return sum(*from_every_rank(meter.sent))


def tensor_bytes(root):
    """Of every tensor that can be reached from `root` through data."""
    storages, seen, pending = {}, set(), [root]
    while pending:
        if isinstance(item := pending.pop(), torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and (
            isinstance(item, list | tuple | dict) or type(item).__module__.startswith("twinserve")
        ):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return sum(storages.values())


def load_and_measure(folder, layout):
    """With the GPU back end's packing, as the CPU's pads such small matrices by a third."""
    from twinserve_kernels.triton.backend import TritonKernels

    read, counts = Checkpoint.read, Counter()

    def counting_read(checkpoint, name, cut):
        tensor = read(checkpoint, name, cut)
        counts[name] += tensor.numel()
        return tensor

    capacity = {"max_total_tokens": PAGE_SIZE, "max_running_requests": 1}
    settings = settings_for(folder, layout, rank=dist.get_rank(), **capacity)
    device = CpuDevice(TritonKernels(torch.device("cpu"), torch.float32))
    with mock.patch.object(Checkpoint, "read", counting_read):
        loaded = load_model(settings, device=device)
    names = list(loaded.model.config.shapes)
    weights, cache = from_every_rank(
        tensor_bytes(loaded.model), tensor_bytes(loaded.pool.shard.layer_caches)
    )
    reads = dict(zip(names, from_every_rank(*(counts[name] for name in names)), strict=True))
    return {"weights": weights, "cache": cache, "reads": reads}


def measure_all(folders):
    return [
        load_and_measure(folders[family], layout)
        | {"sent": [bytes_sent(folders[family], layout, length) for length in (1, PROMPT)]}
        for family, layout in CASES
    ]


@pytest.fixture(scope="module")
def measured(tiny):
    pytest.importorskip("triton")
    folders = {family: tiny(family)[1] for family, _ in CASES}
    results = run_world(RANKS, measure_all, folders)
    return [
        (folders[family], layout, result)
        for (family, layout), result in zip(CASES, results, strict=True)
    ]


def test_bytes_per_token_are_those_passed_to_collectives(measured):
    for folder, layout, result in measured:
        decode_alone, with_prefill = result["sent"]
        prefill, decode = (
            plan_tier(role, settings_for(folder, layout)).traffic.total
            for role in ("prefill", "decode")
        )
        assert decode_alone == REQUESTS * decode > 0, layout
        assert with_prefill - decode_alone == REQUESTS * (PROMPT - 1) * prefill > 0, layout


def test_memory_is_what_each_rank_holds(measured):
    for folder, layout, result in measured:
        plan = plan_tier("decode", settings_for(folder, layout))
        # The rest is the rotary table.
        assert result["weights"] == pytest.approx([plan.weight_bytes] * RANKS, rel=0.02), layout
        # One page and one slot, and the scratch ones.
        cache = 2 * (PAGE_SIZE * plan.cache.token_bytes + plan.cache.slot_bytes)
        assert result["cache"] == [cache] * RANKS, layout


def test_each_rank_reads_only_its_shard(measured):
    for folder, layout, result in measured:
        for name, shape in read_model_config(folder).shapes.items():
            reads, whole = result["reads"][name], torch.Size(shape).numel()
            assert max(reads) <= whole <= sum(reads), name
            if ".experts." in name:
                assert sum(reads) == whole, (name, layout)
            elif name.endswith(("o_proj.weight", "embed_tokens.weight", "lm_head.weight")):
                assert sum(reads) == whole * layout["dp_size"], (name, layout)


def test_a_large_model_fits_on_a_screen_with_no_weights_and_no_gpu(tmp_path):
    write_config("qwen3-30b-a3b", tmp_path)
    flags = "--device cuda --tp-size 4 --decode-dp-size 4 --decode-moe-a2a-backend torch"
    output = CliRunner().invoke(app, ["plan", str(tmp_path), *flags.split()]).output
    prefill, decode = output.split("\n\n")
    assert len(output.splitlines()) <= 30
    assert "layers 1-46\n    all-reduce(4)+add+norm > GQA\n" in prefill
    assert "layers 1-47\n    add+norm > GQA\n    add+norm > experts\n" in decode
    # 48 layers, a key and a value of 128 channels in bf16, and 1 or all 4 KV heads.
    assert "KV 24.58 kB" in prefill and "KV 98.30 kB" in decode


@pytest.mark.parametrize("gpus", [8, 32])
@pytest.mark.parametrize(
    ("model", "billions", "kv"),
    [
        ("deepseek-r1", 671, "70.27 kB"),
        ("glm-5.3-flash", 313, "16.90 kB"),
        ("kimi-k2.6", 1026, "70.27 kB"),
    ],
)
def test_flagships_are_planned_at_their_real_size(tmp_path, model, billions, kv, gpus):
    write_config(model, tmp_path)
    config = read_model_config(tmp_path)
    assert round(sum(map(math.prod, config.shapes.values())) / 1e9) == billions
    bits = {"FP8": 8.25, "INT4": 4.5}[config.quantizations[0].encoding.name]
    flags = f"--device cuda --tp-size {gpus} --dp-size {gpus // 8} --ep-size {gpus}"
    output = CliRunner().invoke(app, ["plan", str(tmp_path), *flags.split()]).output
    for tier in output.split("\n\n"):
        assert "sent per token" in tier and f"KV {kv} per token" in tier
        # Replicas each hold the attention weights, which are a small part.
        gigabytes = float(tier.partition("weights ")[2].partition(" GB")[0])
        assert 1 < gigabytes * gpus / (bits / 8 * billions) < 1.25


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp-size 3", "among 3 ranks"),
        ("--enable-fused-all-reduce", "cannot apply"),
        ("--enable-eplb", "needs --ep-size"),
    ],
)
def test_it_refuses_what_a_worker_would(tiny, flags, message):
    with pytest.raises(StartupError, match=message):
        CliRunner().invoke(
            app, ["plan", str(tiny(KIMI)[1]), *flags.split()], catch_exceptions=False
        )
