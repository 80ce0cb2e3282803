"""One KDA layer's work, by our kernels and by fla's, for the two KDA benchmarks.

Both sides start from raw projections and do the convolution, the gates, the recurrence and the
gated norm, and both read and write the two states. fla gets what suits it best: contiguous inputs,
states already gathered from their slots, and `safe_gate` where the gate allows it.
Its calls are those of fla-core 0.6.2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.harness import Bench
from twinserve_kernels.batch import Batch, Span
from twinserve_kernels.parameters import KdaParameters, Norm
from twinserve_kernels.triton.backend import TritonKernels

try:
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
except ImportError as error:
    FLA_MISSING = f"needs fla-core 0.6.2: {error}"
else:
    FLA_MISSING = ""

_TAPS = 4
# Of the output's norm. Each side's own rounding in bf16 is about 0.005.
_AGREEMENT = 0.05


@dataclass(frozen=True)
class Shape:
    heads: int
    dim: int
    lower_bound: float | None

    def __str__(self) -> str:
        return f"{self.heads} heads"


def shapes(bench: Bench) -> list[Shape]:
    """Ling-3.0-tiny's and Kimi-Linear's, which have one gate each."""
    return [Shape(2, 16, -5.0)] if bench.toy else [Shape(16, 128, -5.0), Shape(32, 128, None)]


def why_no_fla(bench: Bench) -> str:
    return FLA_MISSING or ("fla needs a GPU" if bench.toy else "")


class Ours:
    """Sequences that continue from random states: by `lengths` tokens, or by one in decode."""

    def __init__(self, bench: Bench, shape: Shape, lengths: Sequence[int], decode: bool) -> None:
        def normal(*size: int) -> Tensor:
            return torch.randn(size, device=bench.device)

        def ints(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=bench.device)

        heads, dim, width = shape.heads, shape.dim, shape.heads * shape.dim
        rows, slots, start = sum(lengths), 1 + len(lengths), 256
        self.layer = KdaParameters(
            heads=heads,
            head_dim=dim,
            conv_weight=normal(_TAPS, 3 * width) / 2,
            decay_rate=(normal(heads) / 4).exp(),
            decay_bias=normal(width) - 4,
            lower_bound=shape.lower_bound,
            output_norm=Norm(1 + normal(dim) / 4, 1e-6),
        )
        projected = normal(rows, 5 * width + heads).to(bench.dtype)
        qkv, decay, gate, beta = projected.split([3 * width, width, width, heads], 1)
        self.inputs = qkv, decay, beta, gate
        self.conv_state = normal(slots, _TAPS - 1, 3 * width).to(bench.dtype)
        self.recurrent_state = normal(slots, heads, dim, dim)
        self._kernels = TritonKernels(bench.device, bench.dtype)
        batch = Batch(
            token_ids=ints([0] * rows),
            positions=ints([start + step for length in lengths for step in range(length)]),
            row_slots=ints([slot for slot, count in enumerate(lengths, 1) for _ in range(count)]),
            row_starts=ints([0, *accumulate(lengths)]),
            live_rows=ints([rows]),
            page_table=ints([0] * slots)[:, None],
            spans=None if decode else tuple(Span(start, length) for length in lengths),
        )
        self.batch = self._kernels.prepare(batch)

    def __call__(self) -> Tensor:
        states = self.conv_state, self.recurrent_state
        return self._kernels.kda(*self.inputs, self.layer, *states, self.batch)

    @property
    def least_bytes(self) -> int:
        """The inputs, the output, which is as large as the gate, and each state twice."""
        tensors = (
            *self.inputs,
            self.inputs[-1],
            *2 * [self.conv_state[1:], self.recurrent_state[1:]],
        )
        return sum(tensor.nbytes for tensor in tensors)


class Fla:
    """Starts from copies of the inputs and present states of `ours`."""

    def __init__(self, ours: Ours) -> None:
        layer, (qkv, decay, beta, gate) = ours.layer, ours.inputs
        self._decode = ours.batch.spans is None
        # [batch, time]: decode is a batch of single tokens, and prefill one packed row.
        rows = (len(qkv), 1) if self._decode else (1, len(qkv))
        self._by_head = (*rows, layer.heads, layer.head_dim)
        self._qkv = [part.contiguous().view(*rows, -1) for part in qkv.chunk(3, 1)]
        self._decay, self._gate = (x.contiguous().view(self._by_head) for x in (decay, gate))
        self._beta = beta.contiguous().view(*rows, -1)
        self._weights = [part.T.contiguous() for part in layer.conv_weight.chunk(3, 1)]
        # Its conv state is [sequences, channels, taps], and the oldest tap is never used.
        windows = torch.nn.functional.pad(ours.conv_state[1:].mT, (1, 0))
        self._conv_states = [part.clone().contiguous() for part in windows.chunk(3, 1)]
        self._norm = layer.output_norm
        self._recurrence: dict[str, Any] = {
            "A_log": layer.decay_rate.log(),
            "dt_bias": layer.decay_bias,
            "lower_bound": layer.lower_bound,
            "initial_state": ours.recurrent_state[1:].clone(),
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }
        # fla caches its chunk table by these objects, so neither side is timed making one.
        starts = ours.batch.row_starts.long()
        self._lengths = {"cu_seqlens": starts, "cu_seqlens_cpu": starts.cpu()}

    def __call__(self) -> Tensor:
        read = self.recur(self.convolve())
        weight, eps = self._norm.weight, self._norm.eps
        return rms_norm_gated(read, self._gate, weight, None, activation="sigmoid", eps=eps)

    def convolve(self) -> list[Tensor]:
        results = []
        for x, weight, state in zip(self._qkv, self._weights, self._conv_states, strict=True):
            if self._decode:
                y, _ = causal_conv1d_update(x, state, weight=weight, activation="silu")
            else:
                y, _ = causal_conv1d(
                    x, weight, initial_state=state, output_final_state=True, activation="silu",
                    **self._lengths,
                )  # fmt: skip
            results.append(y.view(self._by_head))
        return results

    def recur(self, qkv: list[Tensor]) -> Tensor:
        tensors = *qkv, self._decay, self._beta
        if self._decode:
            return fused_recurrent_kda_fwd(*tensors, inplace_final_state=True, **self._recurrence)[
                0
            ]
        bounded = self._recurrence["lower_bound"] is not None
        return chunk_kda(*tensors, safe_gate=bounded, **self._recurrence, **self._lengths)[0]


def matching_fla(ours: Ours) -> Fla:
    """Runs both once: fla swallows unknown keywords, so only its result shows what it did."""
    fla = Fla(ours)
    expected, actual = fla().float().flatten(), ours().float().flatten()
    difference = float((actual - expected).norm() / expected.norm())
    if not difference < _AGREEMENT:
        raise RuntimeError(f"our KDA output and fla's differ by {difference:.3g} of their norm")
    return fla
