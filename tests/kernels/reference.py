"""Every operation in plain fp64 torch. Those with a history take one whole sequence."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from twinserve_kernels.interface import GatedWeights
from twinserve_kernels.parameters import (
    GqaParameters,
    KdaParameters,
    MlaParameters,
    Norm,
    RouterParameters,
)


def exact(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float64)


def norm(x: Tensor, parameters: Norm) -> Tensor:
    x = exact(x)
    return (
        x / (x.square().mean(-1, keepdim=True) + parameters.eps).sqrt() * exact(parameters.weight)
    )


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return exact(x) @ exact(weight).T


def mlp(x: Tensor, weights: GatedWeights, limit: float) -> Tensor:
    gate, up, down = weights
    return linear(silu(linear(x, gate)).clamp(max=limit) * linear(x, up).clamp(-limit, limit), down)


def ranked(values: Tensor) -> Tensor:
    """Indices along the last dimension, largest first, ties by lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)


def route(x: Tensor, weight: Tensor, router: RouterParameters) -> tuple[Tensor, Tensor]:
    logits = linear(x, weight)
    scores = logits.softmax(-1) if router.bias is None else logits.sigmoid()
    merits = scores if router.bias is None else scores + exact(router.bias)
    groups = merits.unflatten(-1, (router.groups, -1))
    group_merits = groups.sort(descending=True).values[..., :2].sum(-1)
    dropped = ranked(group_merits).argsort() >= router.kept_groups
    ids = ranked(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1))[:, : router.top_k]
    weights = scores.gather(1, ids)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * router.scale


def experts(
    x: Tensor, blocks: list[GatedWeights], ids: Tensor, weights: Tensor, limit: float
) -> Tensor:
    shares = [(exact(weights) * (ids.cpu() == e)).sum(-1, keepdim=True) for e in range(len(blocks))]
    return sum(share * mlp(x, block, limit) for share, block in zip(shares, blocks, strict=True))


def rotate(x: Tensor, rotary: Tensor | None) -> Tensor:
    """`x` is [tokens, heads, dim]."""
    if rotary is None:
        return x
    cos, sin = exact(rotary)[: len(x), None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [tokens, heads, dim]."""
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)


def gqa(qkv: Tensor, layer: GqaParameters) -> Tensor:
    heads = exact(qkv).unflatten(1, (-1, layer.head_dim))
    query, key, value = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
    if layer.query_norm and layer.key_norm:
        query, key = norm(query, layer.query_norm), norm(key, layer.key_norm)
    query, key = rotate(query, layer.rotary), rotate(key, layer.rotary)
    key, value = (x.repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (key, value))
    return attend(query, key, value, layer.scale).flatten(1)


def mla(
    query: Tensor,
    latent: Tensor,
    gate: Tensor | None,
    key_up: Tensor,
    value_up: Tensor,
    layer: MlaParameters,
) -> Tensor:
    query = exact(query).unflatten(1, (layer.heads, -1))
    nope, rope = query.split([layer.nope_dim, layer.rope_dim], -1)
    latent, shared_key = exact(latent).split([layer.latent_dim, layer.rope_dim], -1)
    latent = norm(latent, layer.latent_norm)
    key, value = (torch.einsum("tc,hdc->thd", latent, exact(up)) for up in (key_up, value_up))
    shared_key = rotate(shared_key[:, None], layer.rotary).expand(-1, layer.heads, -1)
    query = torch.cat([nope, rotate(rope, layer.rotary)], -1)
    out = attend(query, torch.cat([key, shared_key], -1), value, layer.scale)
    return (out if gate is None else out * exact(gate).sigmoid()[..., None]).flatten(1)


def kda(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, layer: KdaParameters
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the final conv and recurrent states."""
    tokens, taps, shape = len(qkv), len(layer.conv_weight), (layer.heads, layer.head_dim)
    padded = pad(exact(qkv), (0, 0, taps - 1, 0))
    convolved = sum(w * padded[j : j + tokens] for j, w in enumerate(exact(layer.conv_weight)))
    query, key, value = silu(convolved).unflatten(1, (3, *shape)).unbind(1)
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    z = (exact(decay) + exact(layer.decay_bias)).unflatten(1, shape)
    rate, beta = exact(layer.decay_rate)[:, None], exact(beta).sigmoid()
    if layer.lower_bound is None:
        log_decay = -rate * softplus(z)
    else:
        log_decay = layer.lower_bound * (rate * z).sigmoid()

    state, outputs = torch.zeros(*shape, layer.head_dim, dtype=torch.float64), []
    for t in range(tokens):
        state = log_decay[t].exp()[..., None] * state
        error = value[t] - torch.einsum("hk,hkv->hv", key[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], key[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", query[t], state) * layer.head_dim**-0.5)
    out = norm(torch.stack(outputs), layer.output_norm).flatten(1) * exact(gate).sigmoid()
    return out, padded[tokens:], state


def sample(
    logits: Tensor, temperature: float, top_p: float, top_k: int, uniform: float, min_p: float = 0
) -> int:
    """For one row of logits."""
    logits = exact(logits)
    if temperature == 0:
        return int(ranked(logits)[0])
    p = (logits / temperature).softmax(-1)
    if 0 < top_k < len(p):
        p = p * (logits >= logits.topk(top_k).values[-1])
    if top_p < 1:
        likeliest = p.sort(descending=True).values
        p = p * (p >= likeliest[likeliest.cumsum(0) >= top_p * p.sum()][0])
    p = p * (p >= min_p * p.max())
    return int((p.cumsum(0) > uniform * p.sum()).nonzero()[0])
