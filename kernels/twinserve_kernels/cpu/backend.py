"""The `Kernels` interface on a CPU: each operation allocates its results and launches kernels."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Batch
from twinserve_kernels.cpu import (
    attention,
    expert_load,
    experts,
    indexer,
    integer_rows,
    kda,
    kv_cache,
    matmul,
    norms,
    packing,
    sampling,
    shared_prefixes,
)
from twinserve_kernels.cpu import streams as residual_streams
from twinserve_kernels.cpu.attention_block import TokenLayout
from twinserve_kernels.cpu.decoders import INT8
from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.launcher import Grid, Launcher
from twinserve_kernels.cpu.packing import LatentUp, Matrices, Mlps
from twinserve_kernels.cpu.simd import LANES
from twinserve_kernels.cpu.target import usable_cores
from twinserve_kernels.interface import GatedBiases, GatedWeights
from twinserve_kernels.parameters import (
    FP8_CACHE,
    STREAMS,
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

KERNELS = tuple(
    value
    for module in (
        attention,
        indexer,
        integer_rows,
        residual_streams,
        expert_load,
        experts,
        kda,
        kv_cache,
        matmul,
        norms,
        packing,
        sampling,
        shared_prefixes,
    )
    for value in vars(module).values()
    if isinstance(value, Kernel)
)


class CpuKernels:
    """Every kernel is ready to run once this is constructed. For one calling thread at a time.

    With `launcher=MetaLauncher()`, nothing is compiled and every result is a meta tensor.
    """

    dtype = torch.float32

    def __init__(self, threads: int | None = None, launcher: Launcher | None = None) -> None:
        self.threads = threads or usable_cores()
        self._launcher = launcher or Launcher(KERNELS, self.threads)
        self._launch, self._empty = self._launcher.launch, self._launcher.empty
        self.device = self._launcher.device

    # Weights

    def pack_matrix(self, weight: Weight, bias: Tensor | None = None) -> Matrices:
        matrix = packing.pack_matrices(self._launcher, [weight])
        return matrix if bias is None else packing.with_bias(self._launcher, matrix, bias)

    def pack_mlp(self, weights: GatedWeights, biases: GatedBiases | None = None) -> Mlps:
        packed = self.pack_experts(1, lambda _: weights)
        if biases is None:
            return packed
        gate, up, down = biases
        return Mlps(
            packing.with_bias(self._launcher, packed.gate_up, gate, up),
            packing.with_bias(self._launcher, packed.down, down),
        )

    def pack_experts(self, count: int, load: Callable[[int], GatedWeights]) -> Mlps:
        for index in range(count):
            gate, up, down = load(index)
            if index == 0:
                packed = Mlps(
                    packing.new_matrices(self._launcher, count, gate, gated=True),
                    packing.new_matrices(self._launcher, count, down),
                )
            packing.fill_matrix(self._launcher, packed.gate_up, index, gate, up)
            packing.fill_matrix(self._launcher, packed.down, index, down)
        return packed

    def expert_tensors(self, weights: Mlps) -> tuple[Tensor, ...]:
        parts = (part for matrices in weights for part in (matrices.data, matrices.scales))
        return tuple(part for part in parts if part is not None)

    def pack_latent_up(self, key_up: Tensor, value_up: Tensor) -> LatentUp:
        return LatentUp(
            packing.pack_matrices(self._launcher, key_up.mT.unbind()),
            packing.pack_matrices(self._launcher, value_up.unbind()),
        )

    # The KV cache

    def new_kv_cache(
        self, layers: int, pages: int, heads: int, width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = layers, pages, heads, PAGE_SIZE, width
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def read_kv(self, cache: Tensor, cache_rows: Tensor) -> Tensor:
        vectors, index = _kv_vectors(cache, cache_rows)
        return torch.from_numpy(vectors.take(index, axis=1))

    def write_kv(self, cache: Tensor, cache_rows: Tensor, values: Tensor) -> None:
        vectors, index = _kv_vectors(cache, cache_rows)
        vectors[:, index] = values.numpy()

    # A forward pass

    def prepare(self, batch: Batch) -> Batch:
        return batch

    def embed(self, table: Matrices, scale: float, batch: Batch) -> Tensor:
        out = self._empty(len(batch.token_ids), table.inputs)
        self._launch(packing.embed, _each_row(out, batch), table, batch.token_ids, scale, out)
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.add_norm(x, None, 0.0, norm, batch)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, scale: float, norm: Norm, batch: Batch
    ) -> Tensor:
        out = self._empty(*residual.shape)
        grid = _each_row(out, batch)
        self._launch(norms.add_norm, grid, residual, update, scale, out.shape[1], norm, out)
        return out

    def write_streams(
        self, streams: Tensor | None, mixing: Tensor | None, update: Tensor, batch: Batch
    ) -> Tensor:
        rows, width = update.shape
        out = self._empty(rows, STREAMS * width)
        grid = _each_row(out, batch)
        self._launch(residual_streams.write_streams, grid, streams, mixing, update, width, out)
        return out

    def read_streams(
        self,
        streams: Tensor,
        layer: tuple[Matrices, StreamParameters] | None,
        norm: Norm,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        rows, width = len(streams), streams.shape[1] // STREAMS
        gates = (self._multiply(streams, layer[0], batch), layer[1]) if layer else (None, None)
        outs = self._empty(rows, width), self._empty(rows, (1 + STREAMS) * STREAMS)
        grid = _each_row(streams, batch)
        self._launch(residual_streams.read_streams, grid, streams, width, *gates, norm, *outs)
        return outs

    def linear(
        self, x: Tensor, matrix: Matrices, batch: Batch, out: Tensor | None = None
    ) -> Tensor:
        return self._multiply(x, matrix, batch, out)

    def mlp(self, x: Tensor, weights: Mlps, limit: float, batch: Batch) -> Tensor:
        hidden = self._multiply(x, weights.gate_up, batch, limit=limit)
        return self._multiply(hidden, weights.down, batch)

    def route(
        self, x: Tensor, matrix: Matrices, router: RouterParameters, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        logits = self._multiply(x, matrix, batch)
        ids = self._empty(len(x), router.top_k, dtype=torch.int32)
        weights = self._empty(len(x), router.top_k)
        grid = _each_row(x, batch)
        self._launch(experts.choose_experts, grid, logits, matrix.outputs, router, ids, weights)
        return ids, weights

    def experts(
        self,
        x: Tensor,
        weights: Mlps,
        expert_ids: Tensor,
        expert_weights: Tensor,
        limit: float,
        addend: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        (rows, top_k), count = expert_ids.shape, len(weights.down.data)
        choices = rows * top_k
        sizes = [1, count, count + 1, choices, choices]
        *parts, sources = self._empty(sum(sizes), dtype=torch.int32).split(sizes)
        runs = experts.Runs(*parts)
        chosen = expert_ids, expert_ids.stride(0), rows, batch.live_rows, top_k
        self._launch(experts.sort_choices, Grid(1), *chosen, count, runs, sources)

        def multiply(x: Tensor, sources: Tensor | None, matrices: Matrices) -> Tensor:
            out = self._empty(choices, matrices.outputs)
            x = self._operand(
                x, matrices, Grid(rows, batch.live_rows, top_k if sources is None else 1)
            )
            grid = Grid(count, runs.run_count, matrices.strips)
            self._launch(experts.multiply_runs, grid, x, sources, runs, matrices, limit, out)
            return out

        results = multiply(multiply(x, sources, weights.gate_up), None, weights.down)
        out = self._empty(rows, weights.down.outputs)
        terms = results, runs.places, expert_weights, top_k, addend
        self._launch(experts.combine_choices, _each_row(x, batch), *terms, out.shape[1], out)
        return out

    def count_experts(self, expert_ids: Tensor, counts: Tensor, batch: Batch) -> None:
        rows, top_k = expert_ids.shape
        chosen = expert_ids, rows, batch.live_rows, top_k
        self._launch(expert_load.count_experts, Grid(1), *chosen, len(counts), counts)

    def pick_copies(self, expert_ids: Tensor, copies: Tensor, batch: Batch) -> Tensor:
        out = self._empty(*expert_ids.shape, dtype=torch.int32)
        grid, table = _each_row(out, batch), (copies, len(copies), copies.stride(0))
        self._launch(expert_load.pick_copies, grid, expert_ids, out.shape[1], *table, out)
        return out

    def gqa(self, qkv: Tensor, layer: GqaParameters, cache: Tensor, batch: Batch) -> Tensor:
        paged, dim = _paged(cache, batch), layer.head_dim
        self._launch(kv_cache.append_gqa, _each_row(qkv, batch), qkv, layer, paged)
        layout = TokenLayout(2 * dim, key_dim=dim, value_start=dim, value_dim=dim)
        return self._attend(qkv, layer.heads, layout, layer.scale, paged, batch)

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
        paged, grid = _paged(cache, batch), _each_row(query, batch)
        groups = self._empty(len(query), layer.kept_groups + 1, dtype=torch.int32)
        out = Selection(groups, self._empty(len(query), dtype=torch.int32), layer.group_size)
        self._launch(indexer.append_index, grid, key, gate, layer, paged)
        self._launch(indexer.pool_groups, grid, layer, paged)
        self._launch(indexer.select_groups, grid, query, head_weights, layer, paged, out)
        return out

    def mla(
        self,
        query: Tensor,
        latent: Tensor,
        gate: Tensor | None,
        latent_up: LatentUp,
        layer: MlaParameters,
        cache: Tensor,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        paged, grid, heads = _paged(cache, batch), _each_row(query, batch), layer.heads
        key_dim = layer.latent_dim + layer.rope_dim
        absorbed = self._empty(len(query), heads * key_dim)
        self._multiply(query, latent_up.query_to_latent, batch, absorbed)
        self._launch(kv_cache.append_mla, grid, query, latent, layer, paged, absorbed)
        layout = TokenLayout(cache.shape[-1], key_dim, value_start=0, value_dim=layer.latent_dim)
        mixed = self._attend(absorbed, heads, layout, layer.scale, paged, batch, selection)
        out = self._multiply(mixed, latent_up.latent_to_value, batch)
        if gate is not None:
            self._launch(attention.gate_heads, grid, out, gate, heads, layer.value_dim)
        return out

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
        out = self._empty(*gate.shape)
        # In decode a sequence is a row, and in prefill there are at least as many live rows.
        grid = Grid(len(batch.row_starts) - 1, batch.live_rows, layer.heads)
        form = layer, len(layer.conv_weight), layer.lower_bound is not None
        states = conv_state, recurrent_state
        self._launch(kda.kda, grid, qkv, decay, beta, gate, *form, *states, batch, out)
        return out

    def sample(self, logits: Tensor, rows: SamplingRows, batch: Batch) -> None:
        self._launch(sampling.sample, _each_row(logits, batch), logits, logits.shape[1], rows)

    # Graphs

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._launcher.capture(step)

    def _multiply(
        self,
        x: Tensor,
        weights: Matrices,
        batch: Batch,
        out: Tensor | None = None,
        limit: float = math.inf,
    ) -> Tensor:
        """With several matrices, each maps the start of one equal part of `x` to that of `out`."""
        rows, heads = len(x), len(weights.data)
        if out is None:
            out = self._empty(rows, heads * weights.outputs)
        x_stride, out_stride = x.shape[1] // heads, out.shape[1] // heads
        assert x_stride >= weights.inputs and out_stride >= weights.outputs and len(out) >= rows
        grid = Grid(math.ceil(rows / matmul.BLOCK_ROWS), None, heads * weights.strips)
        x = self._operand(x, weights, _each_row(x, batch))
        inputs = x, rows, batch.live_rows, weights, heads, x_stride
        self._launch(matmul.linear, grid, *inputs, limit, out, out_stride)
        return out

    def _operand(self, x: Tensor, weights: Matrices, rows: Grid) -> Tensor:
        """`x` in the form that `weights` multiply. Only the rows that are tasks of `rows` count."""
        if weights.storage != INT8:
            return x
        assert x.shape[1] < 2 * weights.inputs, "heads cannot be INT8"
        out = self._empty(len(x), integer_rows.words_in_row(weights.inputs, weights.group))
        self._launch(integer_rows.round_rows, rows, x, weights.inputs, weights.group, out)
        return out

    def _attend(
        self,
        queries: Tensor,
        heads: int,
        layout: TokenLayout,
        scale: float,
        cache: kv_cache.PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        rows, group, decoding = len(queries), heads // cache.heads, batch.spans is None
        unit_rows = 1 if decoding or selection else max(1, LANES // group)
        units, tasks_per_unit = math.ceil(rows / unit_rows), cache.heads * math.ceil(group / LANES)
        work = attention.Attention(queries, rows, batch.live_rows, unit_rows, group, layout, scale)
        out = self._empty(rows, heads * layout.value_dim)
        grid = Grid(units, batch.live_rows, tasks_per_unit)
        if selection:
            stride = selection.groups.stride(0)
            self._launch(attention.attend_selected, grid, work, cache, selection, stride, out)
            return out
        shared = self._attend_shared(work, cache) if decoding else None
        partials = None
        if decoding and units * tasks_per_unit < 4 * self.threads:
            strands = Grid(units, batch.live_rows, tasks_per_unit * attention.STRANDS)
            partials = self._empty(units * strands.tasks_per_unit, (2 + layout.value_dim) * LANES)
            self._launch(attention.attend_strands, strands, work, cache, shared, partials)
        self._launch(attention.attend, grid, work, cache, shared, partials, out)
        return out

    def _attend_shared(
        self, work: attention.Attention, cache: kv_cache.PagedCache
    ) -> shared_prefixes.SharedPrefixes | None:
        longest_run, most_runs = LANES // work.group, work.rows // 2
        if longest_run < 2 or not most_runs:
            return None
        sizes, tasks = [1, *[most_runs] * 3, work.rows], cache.heads * attention.STRANDS
        shared = shared_prefixes.SharedPrefixes._make(
            (
                *self._empty(sum(sizes), dtype=torch.int32).split(sizes),
                self._empty(most_runs * tasks, (2 + work.layout.value_dim) * LANES),
            )
        )
        rows = work.rows, work.live_rows, longest_run
        self._launch(shared_prefixes.find_shared_prefixes, Grid(1), cache, *rows, shared)
        grid = Grid(most_runs, shared.run_count, tasks)
        self._launch(attention.attend_shared, grid, work, cache, shared)
        return shared


def _each_row(x: Tensor, batch: Batch) -> Grid:
    return Grid(len(x), batch.live_rows)


def _paged(cache: Tensor, batch: Batch) -> kv_cache.PagedCache:
    words = cache.view(torch.float32)
    _, heads, _, width = words.shape
    table = batch.page_table
    return kv_cache.PagedCache(
        words,
        heads,
        width,
        cache.dtype == FP8_CACHE,
        table,
        table.stride(0),
        batch.row_slots,
        batch.positions,
    )


def _kv_vectors(cache: Tensor, cache_rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The cache as [layer, vector, channel], and each [head, token]'s vector.

    NumPy copies a vector at a time, where torch's indexing copies an element at a time.
    """
    layers, pages, heads, _, width = cache.shape
    page, offset = np.divmod(cache_rows.numpy().astype(np.intp), PAGE_SIZE)
    index = (page * heads + np.arange(heads)[:, None]) * PAGE_SIZE + offset
    return cache.view(layers, pages * heads * PAGE_SIZE, width).numpy(), index
