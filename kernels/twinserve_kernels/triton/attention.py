"""GQA and MLA over the paged cache.

Both append the step's tokens to the cache, and then attend either by rows (decode, and prefill
of a few tokens) or by tiles. By rows, MLA is absorbed: queries are projected into the latent
space and outputs out of it, so a key is read once for all heads. That takes 3.4 times the
arithmetic for each query and key, so by tiles it expands the latents instead. Sparse MLA always
goes by rows, as each has keys of its own.
"""

import torch
from torch import Tensor

from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import GqaParameters, MlaParameters, Selection
from twinserve_kernels.triton.attention_append import append_gqa, append_mla
from twinserve_kernels.triton.attention_plan import TileTable, plan_tiles
from twinserve_kernels.triton.attention_rows import attend_rows
from twinserve_kernels.triton.attention_softmax import Queries
from twinserve_kernels.triton.attention_tiles import attend_cached, attend_expanded
from twinserve_kernels.triton.launcher import Launcher

__all__ = ["TileTable", "gqa", "mla", "pack_latent_up", "plan_tiles"]


def pack_latent_up(
    key_up: Tensor, value_up: Tensor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """[heads, nope_dim + value_dim, latent_dim]."""
    return torch.cat([key_up, value_up], dim=1).to(device, dtype).contiguous()


def gqa(
    launch: Launcher,
    qkv: Tensor,
    layer: GqaParameters,
    cache: Tensor,
    batch: Batch,
    tiles: TileTable | None,
) -> Tensor:
    queries = Queries(append_gqa(launch, qkv, layer, cache, batch), None, None, layer.scale)
    if tiles is not None and tiles.tiled:
        return attend_cached(launch, queries, cache, batch, tiles).flatten(1)
    return attend_rows(launch, queries, cache, keys_are_values=False, batch=batch).flatten(1)


def mla(
    launch: Launcher,
    query: Tensor,
    latent: Tensor,
    gate: Tensor | None,
    latent_up: Tensor,
    layer: MlaParameters,
    cache: Tensor,
    batch: Batch,
    tiles: TileTable | None,
    selection: Selection | None = None,
) -> Tensor:
    rope = append_mla(launch, query, latent, layer, cache, batch)
    nope = query.unflatten(1, (layer.heads, -1))[..., : layer.nope_dim]
    if tiles is not None and tiles.expanded and selection is None:
        queries = Queries(nope, rope, gate, layer.scale)
        return attend_expanded(launch, queries, latent_up, cache, batch, tiles).flatten(1)
    key_up, value_up = latent_up.split([layer.nope_dim, layer.value_dim], dim=1)
    queries = Queries(_project_heads(nope, key_up), rope, gate, layer.scale)
    attended = attend_rows(
        launch, queries, cache, keys_are_values=True, batch=batch, selection=selection
    )
    return _project_heads(attended, value_up.mT).flatten(1)


def _project_heads(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, inputs] by [heads, inputs, outputs], into a contiguous [T, heads, outputs]."""
    output = x.new_empty((*x.shape[:2], matrices.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices, out=output.transpose(0, 1))
    return output
