"""`Kernels` on a GPU. The interface documents the operations."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

import torch
from torch import Tensor

from twinserve_kernels.batch import Batch
from twinserve_kernels.interface import GatedBiases, GatedWeights, Packed
from twinserve_kernels.parameters import (
    GqaParameters,
    IndexParameters,
    KdaParameters,
    MlaParameters,
    Norm,
    RouterParameters,
    SamplingRows,
    Selection,
    StreamParameters,
)
from twinserve_kernels.quantized import Weight
from twinserve_kernels.triton import (
    attention,
    dense,
    expert_load,
    experts,
    few_rows,
    indexer,
    kda,
    kv_cache,
    norms,
    routing,
    sampling,
)
from twinserve_kernels.triton import streams as residual_streams
from twinserve_kernels.triton.device import GraphRecorder, describe_gpu, upload
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.weights import GatedBlocks, Matrix, pack_gated, pack_matrix


@dataclass(frozen=True, slots=True)
class _PrefillBatch(Batch):
    chunks: kda.ChunkTable
    tiles: attention.TileTable


class TritonKernels:
    """Launches go to the calling thread's current device and stream."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._launch = launcher or Launcher(describe_gpu(device))
        self._graphs = GraphRecorder(device) if device.type == "cuda" else None

    def pack_matrix(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        matrix = pack_matrix(weight, self.device, self.dtype)
        return matrix if bias is None else replace(matrix, bias=bias.to(self.device, self.dtype))

    def pack_mlp(self, weights: GatedWeights, biases: GatedBiases | None = None) -> GatedBlocks:
        blocks = self.pack_experts(1, lambda _: weights)
        if biases is None:
            return blocks
        gate, up, down = (bias.to(self.device, self.dtype) for bias in biases)
        return replace(blocks, gate_up_bias=torch.stack([gate, up], 1).flatten(), down_bias=down)

    def pack_experts(self, count: int, load: Callable[[int], GatedWeights]) -> GatedBlocks:
        return pack_gated(count, load, self.device, self.dtype)

    def expert_tensors(self, weights: GatedBlocks) -> tuple[Tensor, ...]:
        parts = *weights.gate_up.operands, *weights.down.operands
        return tuple(part for part in parts if part is not None)

    def pack_latent_up(self, key_up: Tensor, value_up: Tensor) -> Packed:
        return attention.pack_latent_up(key_up, value_up, self.device, self.dtype)

    def new_kv_cache(
        self, layers: int, pages: int, heads: int, width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        return kv_cache.new_kv_cache(layers, pages, heads, width, self.device, dtype or self.dtype)

    def read_kv(self, cache: Tensor, cache_rows: Tensor) -> Tensor:
        return kv_cache.read_kv(self._launch, cache, cache_rows)

    def write_kv(self, cache: Tensor, cache_rows: Tensor, values: Tensor) -> None:
        kv_cache.write_kv(self._launch, cache, cache_rows, values)

    def prepare(self, batch: Batch) -> Batch:
        if batch.spans is None:
            return batch
        to_device = partial(upload, device=self.device)
        return _PrefillBatch(
            **{field.name: getattr(batch, field.name) for field in fields(Batch)},
            chunks=kda.plan_chunks(batch.spans, to_device),
            tiles=attention.plan_tiles(batch.spans, to_device),
        )

    def embed(self, table: Matrix, scale: float, batch: Batch) -> Tensor:
        return norms.embed(self._launch, table.values, scale, batch.token_ids)

    def norm(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return norms.add_norm(self._launch, x, None, 0.0, norm)

    def add_norm(
        self, residual: Tensor, update: Tensor, scale: float, norm: Norm, batch: Batch
    ) -> Tensor:
        return norms.add_norm(self._launch, residual, update, scale, norm)

    def write_streams(
        self, streams: Tensor | None, mixing: Tensor | None, update: Tensor, batch: Batch
    ) -> Tensor:
        return residual_streams.write_streams(self._launch, streams, mixing, update)

    def read_streams(
        self,
        streams: Tensor,
        layer: tuple[Matrix, StreamParameters] | None,
        norm: Norm,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        if layer is None:
            return residual_streams.read_streams(self._launch, streams, None, None, norm)
        matrix, parameters = layer
        projected = parameters.base.new_empty((len(streams), len(parameters.base)))
        self.linear(streams, matrix, batch, projected)
        return residual_streams.read_streams(self._launch, streams, projected, parameters, norm)

    def linear(self, x: Tensor, matrix: Matrix, batch: Batch, out: Tensor | None = None) -> Tensor:
        if matrix.quantized is not None:
            return dense.multiply(self._launch, x, matrix.quantized, matrix.bias, out)
        if out is None:
            return torch.nn.functional.linear(x, matrix.values, matrix.bias)
        dense.multiply_unrounded(x, matrix.values, out)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def mlp(self, x: Tensor, weights: GatedBlocks, limit: float, batch: Batch) -> Tensor:
        # Each row would read the same matrices again, which soon costs more than a third launch.
        if len(x) > 1 or weights.down_bias is not None:
            return dense.mlp(self._launch, x, weights, limit)
        return few_rows.gated_blocks(
            self._launch, x, weights, None, None, limit, None, batch.live_rows
        )

    def route(
        self, x: Tensor, matrix: Matrix, router: RouterParameters, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return routing.route(self._launch, x, matrix.exact, router)

    def experts(
        self,
        x: Tensor,
        weights: GatedBlocks,
        expert_ids: Tensor,
        expert_weights: Tensor,
        limit: float,
        addend: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        compute = few_rows.gated_blocks if len(x) <= few_rows.MOST_ROWS else experts.experts
        choices = expert_ids.contiguous(), expert_weights.contiguous()
        return compute(self._launch, x, weights, *choices, limit, addend, batch.live_rows)

    def count_experts(self, expert_ids: Tensor, counts: Tensor, batch: Batch) -> None:
        expert_load.count_experts(self._launch, expert_ids, counts, batch.live_rows)

    def pick_copies(self, expert_ids: Tensor, copies: Tensor, batch: Batch) -> Tensor:
        return expert_load.pick_copies(self._launch, expert_ids, copies, batch.live_rows)

    def gqa(self, qkv: Tensor, layer: GqaParameters, cache: Tensor, batch: Batch) -> Tensor:
        return attention.gqa(self._launch, qkv, layer, cache, batch, _tiles(batch))

    def select_tokens(
        self,
        query: Tensor,
        head_weights: Tensor,
        key: Tensor,
        gate: Tensor,
        layer: IndexParameters,
        cache: Tensor,
        batch: Batch,
    ) -> Selection:
        inputs = query, head_weights, key, gate
        return indexer.select_tokens(self._launch, *inputs, layer, cache, batch)

    def mla(
        self,
        query: Tensor,
        latent: Tensor,
        gate: Tensor | None,
        latent_up: Packed,
        layer: MlaParameters,
        cache: Tensor,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        return attention.mla(
            self._launch,
            query,
            latent,
            gate,
            latent_up,
            layer,
            cache,
            batch,
            _tiles(batch),
            selection,
        )

    def kda(
        self,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        layer: KdaParameters,
        conv_state: Tensor,
        recurrent_state: Tensor,
        batch: Batch,
    ) -> Tensor:
        states = conv_state, recurrent_state
        return kda.kda(self._launch, qkv, decay, beta, gate, layer, *states, batch, _chunks(batch))

    def sample(self, logits: Tensor, rows: SamplingRows, batch: Batch) -> None:
        sampling.sample(self._launch, logits, rows, batch.live_rows)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step if self._graphs is None else self._graphs.capture(step)


def _chunks(batch: Batch) -> kda.ChunkTable | None:
    return batch.chunks if isinstance(batch, _PrefillBatch) else None


def _tiles(batch: Batch) -> attention.TileTable | None:
    return batch.tiles if isinstance(batch, _PrefillBatch) else None
