"""Counting experts, dealing rows among their copies, and replacing packed experts."""

import dataclasses
import math

import torch

from tests.kernels import inputs

ROWS, LIVE, EXPERTS = 100, 93, 5


def padded_step(kernels):
    """Ids from -1 to one past the last expert, in a batch that ends in pad rows."""
    ids = torch.randint(-1, EXPERTS + 1, (ROWS, 3))
    batch = inputs.plain_batch(kernels, ROWS)
    return ids, dataclasses.replace(batch, live_rows=inputs.ints(kernels, [LIVE]))


def test_counts_add_up_the_live_rows(kernels):
    ids, batch = padded_step(kernels)
    counts = torch.full((EXPERTS + 2,), 2**32 - 1, device=kernels.device)
    kernels.count_experts(inputs.ints(kernels, ids), counts[1:-1], batch)
    expected = [int((ids[:LIVE] == expert).sum()) for expert in range(EXPERTS)]
    assert (counts - (2**32 - 1)).tolist() == [0, *expected, 0]


def test_rows_take_an_experts_copies_in_turn(kernels):
    ids, batch = padded_step(kernels)
    slots = {0: [4], 1: [0, 7], 2: [1, 5, 6], 3: [2], 4: [3]}
    table = inputs.ints(kernels, [[len(own), *own, 99, 99][:4] for own in slots.values()])
    picked = kernels.pick_copies(inputs.ints(kernels, ids), table, batch)
    assert picked[:LIVE].tolist() == [
        [slots[e][row % len(slots[e])] if e in slots else -1 for e in chosen]
        for row, chosen in enumerate(ids[:LIVE].tolist())
    ]


def test_overwriting_an_experts_tensors_replaces_it(kernels):
    packed = kernels.pack_experts(2, lambda _: inputs.gated_weights(16, 16))
    x, batch = inputs.activations(kernels, 1, 16), inputs.plain_batch(kernels, 1)

    def run(expert):
        ids, weights = inputs.ints(kernels, [[expert]]), inputs.floats(kernels, [[1]])
        return kernels.experts(x, packed, ids, weights, math.inf, None, batch).tolist()

    assert run(0) != run(1)
    for tensor in kernels.expert_tensors(packed):
        tensor[0] = tensor[1]
    assert run(0) == run(1)
