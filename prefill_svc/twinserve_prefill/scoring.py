"""Prompt logprobs: what the model gave each token that came next."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.boundaries.forward import Forward
from twinserve_engine.loading import LoadedModel
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import SamplingRows

# Logits are large, so only this many rows have theirs at once.
_BLOCK_ROWS = 64


def score_rows(
    loaded: LoadedModel, forward: Forward, x: Tensor, batch: Batch, targets: np.ndarray, top: int
) -> Tensor:
    """`SamplingRows.results` for each row of the head's input whose target is not -1."""
    kernels, upload = loaded.model.kernels, loaded.device.upload
    scored = np.flatnonzero(targets >= 0)
    rows = SamplingRows.greedy(_BLOCK_ROWS, x.device)
    rows.top_count.fill_(top)
    logits = x.new_empty((_BLOCK_ROWS, loaded.model.config.vocab_size), dtype=torch.float32)
    results = [rows.results(top)[:0]]
    for first in range(0, len(scored), _BLOCK_ROWS):
        block = scored[first : first + _BLOCK_ROWS]
        count = len(block)
        live = replace(batch, live_rows=upload(np.array([count], np.int32)))
        forward.logits(x.index_select(0, upload(block)), live, logits[:count])
        kernels.sample(logits[:count], replace(rows, given_token=upload(targets[block])), live)
        results.append(rows.results(top)[:count])
    return torch.cat(results)
