"""The KDA operation: three launches in prefill, and one in decode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from twinserve_kernels.batch import Batch, Span
from twinserve_kernels.parameters import KdaParameters
from twinserve_kernels.triton.attention_softmax import padded
from twinserve_kernels.triton.kda_decode import kda_step
from twinserve_kernels.triton.kda_prefill import (
    CHUNK,
    kda_chunk_terms,
    kda_output_norm,
    kda_scan,
    terms_width,
    token_masks,
)
from twinserve_kernels.triton.launcher import Gpu, Launcher

_NORM_ROWS = 32


@dataclass(frozen=True, slots=True)
class ChunkTable:
    """How a prefill step is cut into chunks, none of which spans two sequences."""

    # [chunks, 4] int32: first row, tokens, and `in_history` and `in_batch` as in `kda_tokens`.
    chunks: Tensor
    # [S, 4] int32: first row, tokens, first position and first chunk. The longest come first, so
    # that no long scan starts late.
    sequences: Tensor
    masks: Tensor  # `token_masks`


def plan_chunks(spans: Sequence[Span], upload: Callable[[np.ndarray], Tensor]) -> ChunkTable:
    size = CHUNK.value
    chunks: list[tuple[int, int, int, int]] = []
    sequences = []
    row = 0
    for span in spans:
        sequences.append((row, span.count, span.start, len(chunks)))
        for step in range(0, span.count, size):
            in_history = 0 if step else span.start
            chunks.append((row + step, min(size, span.count - step), in_history, step))
        row += span.count
    sequences.sort(key=lambda entry: -entry[1])
    table = upload(np.array(chunks + sequences, np.int32))
    return ChunkTable(table[: len(chunks)], table[len(chunks) :], upload(token_masks()))


def kda(
    launch: Launcher,
    qkv: Tensor,
    decay: Tensor,
    beta: Tensor,
    gate: Tensor,
    layer: KdaParameters,
    conv_state: Tensor,
    recurrent_state: Tensor,
    batch: Batch,
    chunks: ChunkTable | None,
) -> Tensor:
    """`Kernels.kda`, with `chunks` None in decode. Both pools are contiguous."""
    rows, heads = qkv.shape[0], layer.heads
    block = padded(layer.head_dim)
    out = qkv.new_empty((rows, heads * layer.head_dim))
    # Row strides are those of the model's projections, the same in every step.
    head_shape = {"HEADS": heads, "DIM": layer.head_dim, "BLOCK": block}
    conv = {"QKV_STRIDE": qkv.stride(0), "TAPS": layer.conv_weight.shape[0]}
    gates = {
        "DECAY_STRIDE": decay.stride(0),
        "BETA_STRIDE": beta.stride(0),
        "LOWER_BOUND": layer.lower_bound,
    }
    norm = {"GATE_STRIDE": gate.stride(0), "EPS": layer.output_norm.eps}
    weights = layer.conv_weight, layer.decay_rate, layer.decay_bias

    if chunks is None:
        # 128 threads. With more threads than channels, each repeats the convolution for its rows.
        warps = 2 if launch.gpu.is_amd else 4
        launch(
            kda_step, (rows * heads,),
            qkv, decay, beta, gate, out, *weights, layer.output_norm.weight,
            conv_state, recurrent_state, batch.row_slots, batch.positions, batch.live_rows,
            **head_shape, **conv, **gates, **norm, num_warps=warps,
        )  # fmt: skip
        return out

    chunk_count, sequence_count = chunks.chunks.shape[0], chunks.sequences.shape[0]
    terms = qkv.new_empty((rows, heads, terms_width(block)))
    chunk_decays = qkv.new_empty((chunk_count, heads, block), dtype=torch.float32)
    # fp32 products run on the vector units, with both operands in registers.
    warps = 8 if qkv.dtype == torch.float32 else 4
    launch(
        kda_chunk_terms, (chunk_count * heads,),
        qkv, decay, beta, *weights, conv_state, batch.row_slots,
        chunks.chunks, chunks.masks, terms, chunk_decays,
        **head_shape, **conv, **gates, num_warps=warps, num_stages=1 if launch.gpu.is_amd else 2,
    )  # fmt: skip
    # 64 rows are the least that Hopper's asynchronous matrix instruction takes.
    values = min(block, 64)
    launch(
        kda_scan, (sequence_count * heads * (block // values),),
        terms, chunk_decays, chunks.sequences, batch.row_slots, qkv, conv_state, recurrent_state,
        out, **head_shape, **conv, VALUES=values, STAGES=_scan_stages(launch.gpu, terms),
        num_warps=warps,
    )  # fmt: skip
    launch(
        kda_output_norm, (-(-rows // _NORM_ROWS) * heads,),
        out, gate, layer.output_norm.weight, rows, **head_shape, **norm, ROWS=_NORM_ROWS,
        num_warps=4,
    )  # fmt: skip
    return out


def _scan_stages(gpu: Gpu, terms: Tensor) -> int:
    """How many chunks' terms the scan has in flight, in shared memory."""
    chunk_bytes = CHUNK.value * terms.shape[2] * terms.element_size()
    return max(1, min(3, gpu.shared_memory // chunk_bytes))
