"""Selection and attention deep in a context, which whole tiny models never reach."""

import pytest
import torch

from tests.kernels import inputs
from tests.kernels.reference import exact
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.parameters import FP8_CACHE, IndexParameters, MlaParameters

HEADS, LATENT, DIM, SIZE, KEPT, CONTEXT = 3, 32, 8, 4, 40, 4400
# By slot: none kept out, one kept out, and more groups than are ranked at once. No row ends a
# group, so every group's key is the one that the test wrote.
POSITIONS = {1: 0, 2: KEPT * SIZE + 2, 3: (KEPT + 1) * SIZE, 4: CONTEXT - 3}


def expected_tokens(history, query, head_weights, position):
    groups = (position + 1) // SIZE
    keys = history[SIZE - 1 : groups * SIZE : SIZE, LATENT : LATENT + DIM]
    scores = (keys @ query.view(HEADS, DIM).T).relu() @ head_weights
    best = scores.sort(descending=True, stable=True).indices[:KEPT].tolist()
    kept = [group * SIZE + place for group in best for place in range(SIZE)]
    return sorted(kept) + list(range(groups * SIZE, position + 1))


@pytest.mark.parametrize(
    "sign, is_fp8", [(1, True), (-1, False)], ids=["positive scores in fp8", "negative and tied"]
)
def test_rows_attend_to_their_best_groups(kernels, sign, is_fp8, monkeypatch, request):
    if "triton" in request.node.name:  # Two rows to a window.
        monkeypatch.setattr("twinserve_kernels.triton.indexer.MOST_SCORES", 2 * CONTEXT // SIZE)
    table = inputs.page_table(kernels, len(POSITIONS), CONTEXT)
    tokens = inputs.floats(kernels, torch.randn(table.numel() * PAGE_SIZE, LATENT + 2 * DIM))
    cache = tokens.view(1, -1, 1, PAGE_SIZE, tokens.shape[1])
    for slot, position in POSITIONS.items():
        unwritten = torch.arange(position, CONTEXT)
        cache[0, table[slot, unwritten // PAGE_SIZE], 0, unwritten % PAGE_SIZE] = torch.nan
    if is_fp8:
        parts = cache[..., :LATENT].to(torch.float8_e4m3fn), cache[..., LATENT:]
        cache = torch.cat([part.view(FP8_CACHE) for part in parts], -1)

    def history(slot):
        tokens = cache[0, table[slot].long()].view(CONTEXT, -1)
        if not is_fp8:
            return tokens
        latents, index = tokens[:, :LATENT], tokens[:, LATENT:]
        return torch.cat([latents.view(torch.float8_e4m3fn).float(), index.view(torch.float32)], 1)

    batch = inputs.decode_batch(kernels, POSITIONS, table, bucket=5)
    widths = HEADS * DIM, HEADS, DIM, DIM, HEADS * LATENT, LATENT
    index_query, weights, key, gate, query, latent = (
        inputs.activations(kernels, 5, width) for width in widths
    )
    weights.abs_().mul_(sign)
    biases = (inputs.floats(kernels, torch.randn(shape)) for shape in [(DIM,), (SIZE, DIM)])
    index = IndexParameters(HEADS, DIM, SIZE, KEPT, inputs.norm(kernels, DIM), *biases)
    layer = MlaParameters(HEADS, LATENT, LATENT, 0, LATENT, 0.3, None, inputs.norm(kernels, LATENT))
    identity = torch.eye(LATENT).expand(HEADS, -1, -1)
    up, queries = kernels.pack_latent_up(identity, identity), exact(query)

    selection = kernels.select_tokens(index_query, weights, key, gate, index, cache[0], batch)
    out = kernels.mla(query, latent, None, up, layer, cache[0], batch, selection)

    for row, (slot, position) in enumerate(POSITIONS.items()):
        tokens = exact(history(slot))
        expected = expected_tokens(tokens, exact(index_query[row]), exact(weights[row]), position)
        groups, count = selection.groups[row].tolist(), selection.last[row].item() + 1
        assert sorted(groups[n // SIZE] * SIZE + n % SIZE for n in range(count)) == expected
        latents = tokens[expected, :LATENT]
        attended = (queries[row].view(HEADS, -1) @ latents.T * layer.scale).softmax(1) @ latents
        inputs.assert_close(kernels, out[row], attended.flatten())
