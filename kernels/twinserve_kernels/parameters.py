"""The constants and small weights of each fused operation. Tensors are fp32, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_TOP_LOGPROBS = 20
FP8_CACHE = torch.uint8
"""The dtype of a KV cache that holds the bits of float8_e4m3fn, which not every GPU has a type for.

Values are unscaled, round to the nearest (ties to even) and saturate at 448, as does a NaN.
"""
STREAMS = 4
"""How many residual streams a model has, if it has more than one."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm: `x / sqrt(mean(x^2) + eps) * weight`."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class GqaParameters:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # [positions, head_dim], cosines then sines. Channel i pairs with i + head_dim / 2.
    rotary: Tensor
    # Per head, before the rotation. Both or neither.
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True, slots=True)
class MlaParameters:
    heads: int
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    # [positions, rope_dim], laid out and paired as for GQA. None leaves the channels unrotated.
    rotary: Tensor | None
    latent_norm: Norm


@dataclass(frozen=True, slots=True)
class IndexParameters:
    """Sparse attention picks from groups of adjacent tokens, counted from position 0.

    A token's key is layer-normalised. A whole group's key is the mean of its tokens' keys,
    weighted in each channel by the softmax over the group of gate + `place_bias`. Its score is
    the sum over heads of `head_weight * relu(query . key)`. Ties go to the earlier group.
    """

    heads: int
    dim: int
    group_size: int
    kept_groups: int
    key_norm: Norm
    key_bias: Tensor  # [dim]
    place_bias: Tensor  # [group_size, dim]


@dataclass(frozen=True, slots=True)
class Selection:
    """The tokens that each row attends to: its best whole groups, then its unfinished one.

    For n up to `last[row]`, the n-th is at `groups[row, n // size] * size + n % size`.
    """

    groups: Tensor  # [T, kept_groups + 1] int32
    last: Tensor  # [T] int32
    size: int


@dataclass(frozen=True, slots=True)
class StreamParameters:
    """How a block reads and writes STREAMS residual streams (hyper-connections).

    The RMS-normalised streams are projected, and `projection * scale + base` is cut into three:
    `pre = sigmoid(.) + eps` and `post = 2 * sigmoid(.)`, each [STREAMS], and a square `comb`.
    That takes a softmax along each row, plus eps. Then `rounds` times, its columns are divided by
    their sums + eps, and between those times so are its rows.
    """

    scale: Tensor  # [(2 + STREAMS) * STREAMS]
    base: Tensor  # the same
    eps: float
    rounds: int


@dataclass(frozen=True, slots=True)
class KdaParameters:
    heads: int
    head_dim: int
    conv_weight: Tensor  # [taps, 3 * heads * head_dim]; the last tap multiplies the current token
    decay_rate: Tensor  # [heads], exp(A_log)
    decay_bias: Tensor  # [heads * head_dim]
    # With z = decay + decay_bias, the log decay is `lower_bound * sigmoid(decay_rate * z)`,
    # or `-decay_rate * softplus(z)` when this is None.
    lower_bound: float | None
    output_norm: Norm  # [head_dim], shared by the heads


@dataclass(frozen=True, slots=True)
class RouterParameters:
    """Scores are the softmax of the logits, or their sigmoid when there is a `bias`.

    Selection is on score + bias: rank `groups` equal groups by the sum of their two best, keep
    `kept_groups`, and take the `top_k` best experts in those. Ties go to the lower index.
    The weights are the unbiased scores, divided by their sum + 1e-20 if `normalize`, times `scale`.
    """

    top_k: int
    normalize: bool
    scale: float
    bias: Tensor | None  # [experts]
    groups: int
    kept_groups: int


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """What the sampler reads and writes, for R rows.

    A row with temperature 0 takes its first largest logit. Otherwise p = softmax(logits /
    temperature). top_k keeps every token as likely as the k-th, then top_p keeps every token as
    likely as the one at which the kept mass, likeliest first, reaches top_p of its total, and
    min_p keeps those at least min_p times as likely as the likeliest. The token is the first kept
    one, in id order, at which the running sum exceeds `uniform` times the kept mass. Whatever the
    logits hold, NaN included, every id written is inside the vocabulary.
    """

    temperature: Tensor  # [R] fp32
    top_p: Tensor  # [R] fp32, in (0, 1]
    top_k: Tensor  # [R] int32; 0 keeps all
    min_p: Tensor  # [R] fp32, in [0, 1]
    given_token: Tensor  # [R] int32, a token to report instead of choosing one, or -1
    uniform: Tensor  # [R] fp32, in [0, 1)
    top_count: Tensor  # [R] int32, how many of the likeliest tokens to report

    token_ids: Tensor  # out [R] int32
    logprobs: Tensor  # out [R] fp32, from log_softmax(logits)
    top_token_ids: Tensor  # out [R, MAX_TOP_LOGPROBS] int32, likeliest first, ties by lower id
    top_logprobs: Tensor  # out [R, MAX_TOP_LOGPROBS] fp32

    @staticmethod
    def greedy(rows: int, device: torch.device) -> "SamplingRows":
        def filled(value: float, *shape: int) -> Tensor:
            dtype = torch.int32 if isinstance(value, int) else torch.float32
            return torch.full((rows, *shape), value, dtype=dtype, device=device)

        return SamplingRows(
            temperature=filled(0.0),
            top_p=filled(1.0),
            top_k=filled(0),
            min_p=filled(0.0),
            given_token=filled(-1),
            uniform=filled(0.5),
            top_count=filled(0),
            token_ids=filled(0),
            logprobs=filled(0.0),
            top_token_ids=filled(0, MAX_TOP_LOGPROBS),
            top_logprobs=filled(0.0, MAX_TOP_LOGPROBS),
        )

    def results(self, top_count: int) -> Tensor:
        """The outputs as int32: [R, ids or logprobs' bits, the token then the likeliest]."""
        ids = self.token_ids[:, None], self.top_token_ids[:, :top_count]
        logprobs = self.logprobs[:, None], self.top_logprobs[:, :top_count]
        columns = [part.view(torch.int32) for part in (*ids, *logprobs)]
        return torch.cat(columns, dim=1).unflatten(1, (2, -1))
