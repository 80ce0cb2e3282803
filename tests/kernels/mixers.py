"""The operations that mix tokens, behind one shape, and a driver that feeds them sequences.

A mixer takes all of a row's inputs side by side, in `width` columns. Its caches start as NaN.
"""

import torch
from torch import Tensor

from tests.kernels import inputs, reference
from twinserve_kernels.batch import Batch, Span
from twinserve_kernels.interface import Kernels
from twinserve_kernels.parameters import GqaParameters, KdaParameters, MlaParameters


class Gqa:
    def __init__(self, kernels: Kernels, heads=4, kv_heads=2, dim=16, normed=False):
        norms = (inputs.norm(kernels, dim) if normed else None for _ in range(2))
        rotary = inputs.rotary(kernels, dim)
        self.layer = GqaParameters(heads, kv_heads, dim, dim**-0.5, rotary, *norms)
        self.kernels, self.width = kernels, (heads + 2 * kv_heads) * dim

    def reset(self, table: Tensor) -> None:
        shape = table.numel(), self.layer.kv_heads, 2 * self.layer.head_dim
        self.cache = self.kernels.new_kv_cache(2, *shape).fill_(torch.nan)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.gqa(x, self.layer, self.cache[1], batch)

    def expected(self, x: Tensor) -> Tensor:
        return reference.gqa(x, self.layer)


class Mla:
    def __init__(
        self, kernels: Kernels, heads=4, latent=32, nope=16, rope=8, value=16, ling_style=True
    ):
        """Ling rotates and gates, and Kimi does neither."""
        rotary = inputs.rotary(kernels, rope) if ling_style else None
        scale, norm = (nope + rope) ** -0.5, inputs.norm(kernels, latent)
        self.layer = MlaParameters(heads, latent, nope, rope, value, scale, rotary, norm)
        self.up = inputs.weight(heads, nope, latent), inputs.weight(heads, value, latent)
        self.packed = kernels.pack_latent_up(*self.up)
        self.widths = [heads * (nope + rope), latent + rope, heads]
        self.kernels, self.width, self.gated = kernels, sum(self.widths), ling_style

    def reset(self, table: Tensor) -> None:
        self.cache = self.kernels.new_kv_cache(2, table.numel(), 1, self.widths[1]).fill_(torch.nan)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.mla(*self._split(x), self.packed, self.layer, self.cache[1], batch)

    def expected(self, x: Tensor) -> Tensor:
        return reference.mla(*self._split(x), *self.up, self.layer)

    def _split(self, x: Tensor):
        query, latent, gate = x.split(self.widths, 1)
        return query, latent, gate if self.gated else None


class Kda:
    def __init__(self, kernels: Kernels, heads=2, dim=16, lower_bound=None, rate=1.0):
        self.layer = KdaParameters(
            heads=heads,
            head_dim=dim,
            conv_weight=inputs.floats(kernels, torch.randn(4, 3 * heads * dim) / 2),
            decay_rate=inputs.floats(kernels, rate * (0.5 + torch.rand(heads))),
            decay_bias=inputs.floats(kernels, torch.randn(heads * dim) - 2),
            lower_bound=lower_bound,
            output_norm=inputs.norm(kernels, dim),
        )
        self.widths = [3 * heads * dim, heads * dim, heads, heads * dim]
        self.kernels, self.width = kernels, sum(self.widths)

    def reset(self, table: Tensor) -> None:
        slots, heads, dim = len(table), self.layer.heads, self.layer.head_dim
        nans = inputs.floats(self.kernels, torch.nan)
        self.conv_state = nans.repeat(slots, 3, self.widths[0]).to(self.kernels.dtype)
        self.recurrent_state = nans.repeat(slots, heads, dim, dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        states = self.conv_state, self.recurrent_state
        return self.kernels.kda(*x.split(self.widths, 1), self.layer, *states, batch)

    def expected(self, x: Tensor) -> Tensor:
        return self.expected_with_states(x)[0]

    def expected_with_states(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return reference.kda(*x.split(self.widths, 1), self.layer)


def run(mixer, sequences: list[Tensor], chunk: int, decoded: int, pad_rows=1) -> list[Tensor]:
    """Prefills the sequences together, `chunk` tokens of each at a time, then decodes the last
    `decoded` tokens of each. Sequence i is in slot i + 1.
    """
    kernels, by_slot = mixer.kernels, dict(enumerate(sequences, start=1))
    longest = max(map(len, sequences))
    table = inputs.page_table(kernels, len(sequences), longest)
    mixer.reset(table)
    outputs = {slot: [] for slot in by_slot}

    def step(spans: dict[int, Span], batch: Batch) -> None:
        x = torch.cat([by_slot[slot][s.start : s.start + s.count] for slot, s in spans.items()])
        out = mixer(inputs.among_nans(kernels, x, len(batch.positions) - len(x)), batch)
        parts = out[: len(x)].split([span.count for span in spans.values()])
        for slot, part in zip(spans, parts, strict=True):
            outputs[slot].append(part.clone())

    for start in range(0, longest - decoded, chunk):
        left = {slot: len(x) - decoded - start for slot, x in by_slot.items()}
        spans = {slot: Span(start, min(chunk, count)) for slot, count in left.items() if count > 0}
        step(spans, inputs.prefill_batch(kernels, spans, table))
    for left in range(decoded, 0, -1):
        positions = {slot: len(x) - left for slot, x in by_slot.items()}
        batch = inputs.decode_batch(kernels, positions, table, len(positions) + pad_rows)
        step({slot: Span(position, 1) for slot, position in positions.items()}, batch)
    return [torch.cat(parts) for parts in outputs.values()]
