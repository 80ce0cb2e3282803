"""The launches of real models in bf16, made on meta tensors through the engine's own layers.

Print what every variant needs on every target, which takes several minutes the first time:

    python -m tests.triton.compiling tests.triton.real_models:every_step
"""

import dataclasses
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu.models import write_config
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.layers.block import Rows
from twinserve_engine.models.families import read_model_config
from twinserve_engine.models.model import Model
from twinserve_engine.moe.dispatch import dispatch_nothing
from twinserve_engine.ranks.topology import Topology
from twinserve_kernels.batch import PAGE_SIZE, Batch, Span
from twinserve_kernels.parameters import Norm, SamplingRows
from twinserve_kernels.quantized import Encoding, quantize
from twinserve_kernels.triton import fp8_rows
from twinserve_kernels.triton.all_reduce import MOST_ROWS, Peers, all_reduce_add_norm
from twinserve_kernels.triton.backend import TritonKernels

META = torch.device("meta")
CONTEXT, PAGES, SLOTS = 131_072, 2**18, 2_048
MODELS = ["ling-3.0-tiny", "kimi-linear-48b", "qwen3-30b-a3b"]


def read_config(model):
    """With one stage of each kind, which is enough."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, Path(folder))
        config = read_model_config(Path(folder))
    stages = {stage.block: stage for stage in config.stages}
    return dataclasses.replace(config, stages=tuple(stages.values()))


def every_step(launch):
    """Every class of step, for every model."""
    for config in map(read_config, MODELS):
        model = MetaModel(config, launch)
        for rows in (1 << power for power in range(15)):
            model.prefill(Span(0, rows))
            model.prefill(Span(65_536, rows))
            if rows <= 1024:
                model.decode(rows)
        model.hand_off()
        _fuse_all_reduce(launch, config.hidden_size)
    for encoding in Encoding:
        _quantized_products(launch, encoding, 1, 64, 1024, 8192)
    _fp8_rows(launch)
    for model in "kimi-linear-48b", "qwen3-30b-a3b", "deepseek-r1", "glm-5.3-flash":
        for is_fp8 in False, True:
            attention = _attention_alone(launch, model, is_fp8)
            attention.prefill(Span(65_536, 8192))
            attention.decode(64)
            attention.hand_off()


def typical_steps(launch):
    """Every kernel of every model, in its most used variants."""
    for config in map(read_config, MODELS):
        model = MetaModel(config, launch)
        model.prefill(Span(65_536, 8192))
        model.decode(1)
        model.decode(64)
        model.hand_off()
        _fuse_all_reduce(launch, config.hidden_size)
    # Every decoder and every kernel, but not each in each.
    _quantized_products(launch, Encoding.FP8, 8192)
    _quantized_products(launch, Encoding.INT4, 1)
    _quantized_products(launch, Encoding.FP4, 64)
    _quantized_products(launch, Encoding.INT8, 1)
    _fp8_rows(launch)
    # GLM's indexer and residual streams, then each way to write and read an FP8 cache.
    _attention_alone(launch, "glm-5.3-flash", is_fp8=False).prefill(Span(65_536, 8192))
    for name in "ling-3.0-tiny", "qwen3-30b-a3b":
        _attention_alone(launch, name, is_fp8=True).prefill(Span(65_536, 8192))
    sparse = _attention_alone(launch, "glm-5.3-flash", is_fp8=True)
    sparse.decode(64)
    sparse.hand_off()


def _quantized_products(launch, encoding, *row_counts, hidden=7168, width=2048):
    """At the sizes of DeepSeek-V3 and Kimi K2."""
    kernels, group = (
        TritonKernels(META, torch.bfloat16, launch),
        128 if encoding.per_byte == 1 else 32,
    )
    up, down = (quantize(_floats(*s), encoding, group) for s in [(width, hidden), (hidden, width)])
    matrix, experts = kernels.pack_matrix(up), kernels.pack_experts(64, lambda _: (up, up, down))
    for rows in row_counts:
        x, by_row = _floats(rows, hidden).bfloat16(), _ints(rows)
        batch = Batch(by_row, by_row, by_row, by_row, _ints(1), _ints(1, 1), None)
        kernels.linear(x, matrix, batch)
        kernels.experts(x, experts, _ints(rows, 8), _floats(rows, 8), 10.0, None, batch)


def _fp8_rows(launch):
    codes, scales = fp8_rows.narrow(launch, _floats(64, 7168).bfloat16(), 128)
    fp8_rows.widen(launch, codes, scales, 128, _ints(1), torch.bfloat16)


def _attention_alone(launch, model, is_fp8):
    config = read_config(model)
    stage = config.stages[min(config.kv_layers)]
    return MetaModel(dataclasses.replace(config, stages=(stage,)), launch, is_fp8)


def _fuse_all_reduce(launch, width, ranks=8):
    x, norm = _floats(64, width).bfloat16(), Norm(_floats(width), 1e-6)
    parts, calls = _floats(MOST_ROWS, 2, width).bfloat16(), _ints(MOST_ROWS, ranks)
    all_reduce_add_norm(launch, Peers(1, (parts,) * ranks, (calls,) * ranks), x, x, 1.0, norm)


def _ints(*shape):
    return torch.empty(shape, dtype=torch.int32, device=META)


def _floats(*shape):
    return torch.empty(shape, device=META)


class _MetaWeights:
    def __init__(self, config):
        self.shapes = config.shapes

    def read(self, name, cut):
        return torch.empty(self.shapes[name], dtype=torch.bfloat16, device=META)[cut]


class MetaModel:
    def __init__(self, config, launch, is_fp8=False):
        self._config = config
        self._kernels = kernels = TritonKernels(META, torch.bfloat16, launch)
        source = _MetaWeights(config)
        balanced = {"counts_experts": True, "moves_experts": True}
        self._model = Model(
            config,
            config,
            source,
            kernels,
            Topology(),
            dispatch_nothing,
            1,
            lambda _: None,
            **balanced,
        )
        layout = CacheLayout.of(config, torch.bfloat16, is_fp8)
        self._kv = kernels.new_kv_cache(8, PAGES, layout.kv.heads, layout.kv.width, layout.kv_dtype)
        states = (
            _floats(SLOTS, *layout.state.conv).bfloat16(),
            _floats(SLOTS, *layout.state.recurrent),
        )
        self._caches = [
            (self._kv[1],) if stage in config.kv_layers else states
            for stage in range(len(config.stages))
        ]

    def prefill(self, *spans):
        self._forward(sum(span.count for span in spans), spans)

    def decode(self, rows):
        x, batch = self._forward(rows, None)
        logits = _floats(rows, self._config.vocab_size)
        self._model.logits(x, batch, logits)
        self._kernels.sample(logits, SamplingRows.greedy(rows, logits.device), batch)

    def hand_off(self):
        rows = _ints(4096)
        self._kernels.write_kv(self._kv, rows, self._kernels.read_kv(self._kv, rows))

    def _forward(self, rows, spans):
        by_row, starts = _ints(rows), _ints((len(spans) if spans else rows) + 1)
        page_table = _ints(SLOTS, CONTEXT // PAGE_SIZE)
        batch = Batch(by_row, by_row, by_row, starts, _ints(1), page_table, spans)
        batch = self._kernels.prepare(batch)
        model, residual = self._model, self._model.embed(batch)
        if model.config.streams:
            return self._forward_with_streams(residual, batch), batch
        x = self._kernels.norm(residual, model.norms[0], batch)
        for stage, cache in enumerate(self._caches):
            x = model.run_stage(stage, x, Rows(batch, None, [rows]), cache)
            x = self._kernels.add_norm(residual, x, 1.0, model.norms[stage + 1], batch)
        return x, batch

    def _forward_with_streams(self, x, batch):
        model, streams, mixing = self._model, None, None
        for stage, reader in enumerate(zip(model.connections, model.norms, strict=True)):
            if stage:
                x = model.run_stage(
                    stage - 1, x, Rows(batch, None, [len(x)]), self._caches[stage - 1]
                )
            streams = self._kernels.write_streams(streams, mixing, x, batch)
            x, mixing = self._kernels.read_streams(streams, *reader, batch)
        return x
