"""The operations that a model is made of.

Activations are [T, width] in the back end's `dtype`. An input may be a column slice of a wider
tensor: its rows have any stride and its columns are adjacent. Inputs are left unchanged unless an
operation says otherwise. No operation reads a tensor's value on the host.

Packed weights and the KV cache are in layouts that only their back end knows. Weights arrive as
CPU tensors in bf16, fp16 or fp32, or as `Quantized`, which stay so. Caches start uninitialised and
are reused without clearing.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from twinserve_kernels.batch import Batch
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

Packed: TypeAlias = Any
"""Weights in a back end's own layout, good only for passing back to it."""

GatedWeights: TypeAlias = tuple[Weight, Weight, Weight]
"""A SwiGLU block: gate and up [width, hidden], stored alike, and down [hidden, width]."""

GatedBiases: TypeAlias = tuple[Tensor, Tensor, Tensor]


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype
    """Of activations, and by default of the KV cache."""

    # Weights

    def pack_matrix(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """[outputs, inputs], for `linear`, or if plain and unbiased for `embed` and `route` too."""

    def pack_mlp(self, weights: GatedWeights, biases: GatedBiases | None = None) -> Packed:
        """For `mlp`. `biases` has a vector for each of the three matrices."""

    def pack_experts(self, count: int, load: Callable[[int], GatedWeights]) -> Packed:
        """For `experts`. `load` is called once per expert, so that only one is unpacked at once."""

    def expert_tensors(self, weights: Packed) -> tuple[Tensor, ...]:
        """The memory of packed experts, each tensor contiguous and [count, ...].

        Overwriting one index of them all with another expert's replaces that expert in place.
        """

    def pack_latent_up(self, key_up: Tensor, value_up: Tensor) -> Packed:
        """[heads, nope_dim, latent_dim] and [heads, value_dim, latent_dim], for `mla`."""

    # The KV cache

    def new_kv_cache(
        self, layers: int, pages: int, heads: int, width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[layers, pages, ...], where `cache[layer]` is what `gqa` and `mla` take.

        A token's `width` channels are its key then its value for GQA, and its normalised latent
        then its rotated key for MLA, which has one head. Sparse MLA adds its index.

        `dtype` may be `FP8_CACHE`, for a `width` that is a multiple of 4 and has no index.
        """

    def read_kv(self, cache: Tensor, cache_rows: Tensor) -> Tensor:
        """[layers, heads, tokens, width] for int32 rows `page * PAGE_SIZE + offset`."""

    def write_kv(self, cache: Tensor, cache_rows: Tensor, values: Tensor) -> None:
        """The reverse of `read_kv`."""

    # A forward pass

    def prepare(self, batch: Batch) -> Batch:
        """Adds whatever the back end derives once per step. Operations take the result."""

    def embed(self, table: Packed, scale: float, batch: Batch) -> Tensor:
        """`table[batch.token_ids] * scale`."""

    def norm(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, update: Tensor, scale: float, norm: Norm, batch: Batch
    ) -> Tensor:
        """Does `residual += scale * update` in place, and returns the norm of the sum."""

    def write_streams(
        self, streams: Tensor | None, mixing: Tensor | None, update: Tensor, batch: Batch
    ) -> Tensor:
        """New streams [T, STREAMS * hidden]: `post * update + comb.T @ streams`.

        `mixing` is what `read_streams` returned. With neither, each stream is a copy of `update`.
        """

    def read_streams(
        self,
        streams: Tensor,
        layer: tuple[Packed, StreamParameters] | None,
        norm: Norm,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """The norm of `pre @ streams`, and the mixing: `post` then `comb`, in fp32.

        `layer` has the projection's matrix. Without one, this is the norm of the streams' mean,
        and the mixing is undefined.
        """

    def linear(self, x: Tensor, matrix: Packed, batch: Batch, out: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`. An `out` is contiguous and fp32, and takes the unrounded sums."""

    def mlp(self, x: Tensor, weights: Packed, limit: float, batch: Batch) -> Tensor:
        """`down(min(silu(gate(x)), limit) * clamp(up(x), -limit, limit))`; `limit` may be inf."""

    def route(
        self, x: Tensor, matrix: Packed, router: RouterParameters, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Expert ids [T, top_k] in int32 and their weights in fp32, from fp32 logits."""

    def experts(
        self,
        x: Tensor,
        weights: Packed,
        expert_ids: Tensor,
        expert_weights: Tensor,
        limit: float,
        addend: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        """`addend` + the weighted sum of each row's experts, each computed as in `mlp`.

        An id outside the packed experts adds nothing.
        """

    def count_experts(self, expert_ids: Tensor, counts: Tensor, batch: Batch) -> None:
        """Adds to int64 `counts` [experts] how often each is among the live rows' contiguous ids.

        An id outside `counts` is not counted.
        """

    def pick_copies(self, expert_ids: Tensor, copies: Tensor, batch: Batch) -> Tensor:
        """Replaces each of the contiguous ids by that of one copy of the expert.

        A row of int32 `copies` [experts, 1 + most] is a number n and then n ids, of which token
        row r takes number `r % n`. An id outside `copies` becomes -1.
        """

    def gqa(self, qkv: Tensor, layer: GqaParameters, cache: Tensor, batch: Batch) -> Tensor:
        """Normalises and rotates, appends to the cache, and attends: [T, heads * head_dim].

        `qkv` is [T, (heads + 2 * kv_heads) * head_dim], and may be overwritten.
        """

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
        """Appends to the index, and picks the tokens that each row is to attend to.

        `query` is [T, heads * dim], `head_weights` [T, heads], and `key` and `gate` [T, dim].
        The index is the last 2 * dim channels of each cached token: its key, then its gate. The
        last token of a group holds the group's key in place of its own, so a token's channels
        never change after its own step, and travel with the rest of its KV. They are always of
        `dtype`, so in an FP8 cache each takes several bytes.
        """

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
        """Normalises and rotates, appends to the cache, and attends: [T, heads * value_dim].

        `query` is [T, heads * (nope_dim + rope_dim)] and `latent` is [T, latent_dim + rope_dim];
        both may be overwritten. Each head's output is multiplied by the sigmoid of `gate`
        [T, heads]. A row attends to its `selection`, or without one to every token up to itself.
        """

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
        """Convolution, delta rule and gated norm, updating the states in place: [T, width].

        With width = heads * head_dim, the inputs are raw projections: `qkv` [T, 3 * width],
        `decay` and `gate` [T, width], and `beta` [T, heads]. `conv_state` is
        [slots, taps - 1, 3 * width] in `dtype`, the latest inputs, oldest first.
        `recurrent_state` is [slots, heads, key channel, value channel] in fp32.
        """

    def sample(self, logits: Tensor, rows: SamplingRows, batch: Batch) -> None:
        """Fills the outputs of `rows` from contiguous fp32 logits [R, vocabulary]."""

    # Graphs

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that repeats the launches of `step` on the same addresses.

        `step` may call only the operations above and take views. It may or may not be run for
        real here, so its batch must be all padding. It leaves its results in buffers that it was
        given: the tensors that it makes share their memory with those of other captured steps.
        """
