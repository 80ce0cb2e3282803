"""Takes tokens to the ranks that hold their experts, and brings back the weighted sums."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from twinserve_engine.layers.block import Rows
from twinserve_engine.ranks.communicator import Communicator
from twinserve_kernels.batch import Batch


class ExpertFunction(Protocol):
    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, addend: Tensor | None, batch: Batch
    ) -> Tensor:
        """Over each row's experts that this rank holds, for the batch's live rows."""


class Dispatcher(Protocol):
    """Shapes follow from row counts alone and nothing is read on the host, so calls can be
    captured. Every rank calls it for every expert layer, with rows or without.
    """

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertFunction,
        addend: Tensor | None,
        rows: Rows,
    ) -> Tensor:
        """`ids` number the experts of all ranks, and -1 is none."""


def dispatch_nothing(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertFunction,
    addend: Tensor | None,
    rows: Rows,
) -> Tensor:
    """Every rank has all rows already, and the boundary sums what they yield."""
    return experts(x, ids, weights, addend, rows.batch)


class TorchDispatcher:
    """All-to-all on torch.distributed.

    Each rank is sent every row. Sending fewer would take sizes that only the device knows.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._scope = communicator.topology.everyone.scope

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertFunction,
        addend: Tensor | None,
        rows: Rows,
    ) -> Tensor:
        ranks, counts = self._communicator, rows.rank_counts
        parts = x, ids, weights
        packed = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
        arrived = ranks.all_gather(packed, self._scope, counts)
        columns = arrived.split([part.shape[1] * part.itemsize for part in parts], dim=1)
        all_x, all_ids, all_weights = (
            column.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for column, part in zip(columns, parts, strict=True)
        )
        batch = replace(rows.batch, live_rows=ids.new_full((1,), len(arrived)))
        results = experts(all_x, all_ids, all_weights, None, batch)
        returned = ranks.all_to_all(results, self._scope, counts, [len(x)] * len(counts))
        total = returned.view(len(counts), *x.shape).sum(0)
        return total if addend is None else total.add_(addend)
