"""Applies a step's shaping to its logits, between the forward graph and the sampling graph.

Each operation is exact and acts on one logit, so a row's result cannot depend on its batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from twinserve_decode.shaping import Shaper
from twinserve_engine.devices.interface import Device


def gather_edits(shapers: Sequence[tuple[int, Shaper]]) -> tuple[np.ndarray, np.ndarray]:
    """From each shaper and its row's place among all replicas' rows, to two int32 arrays.

    Edits are [place, token, divisor or addend; edit]. A mask is its place, then its bits.
    """
    places = np.repeat([place for place, _ in shapers], [len(s.token_ids) for _, s in shapers])
    fields = zip(*((s.token_ids, s.divisors, s.addends) for _, s in shapers), strict=True)
    edits = [places, *(np.frombuffer(b"".join(field), np.int32) for field in fields)]
    masks = [
        np.concatenate([[place], np.frombuffer(bits, np.int32)], dtype=np.int32)
        for place, shaper in shapers
        if (bits := shaper.allowed_bits()) is not None
    ]
    return np.array(edits, np.int32), np.array(masks or np.empty((0, 1)), np.int32)


class LogitEditor:
    def __init__(self, device: Device) -> None:
        self._upload = device.upload
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._addends_of_byte = device.upload(np.where(bits, 0, -np.inf).astype(np.float32))

    def apply(self, logits: Tensor, first_place: int, edits: np.ndarray, masks: np.ndarray) -> None:
        """`logits` are the rows from `first_place` on. Edits for other replicas are skipped."""
        rows, vocabulary = logits.shape

        def own(entries: np.ndarray) -> np.ndarray:
            return entries[(entries[:, 0] >= first_place) & (entries[:, 0] < first_place + rows)]

        if len(mine := own(edits.T)):
            cells = self._upload((mine[:, 0] - first_place) * np.int64(vocabulary) + mine[:, 1])
            divisors, addends = self._upload(mine[:, 2:].T.copy().view(np.float32))
            values = logits.view(-1).index_select(0, cells)
            values = torch.where(values > 0, values / divisors, values * divisors) + addends
            logits.view(-1).index_copy_(0, cells, values)
        if len(mine := own(masks)):
            mask_bytes = self._upload(mine[:, 1:].copy().view(np.uint8)).flatten().int()
            addends = self._addends_of_byte.index_select(0, mask_bytes).view(len(mine), -1)
            masked_rows = self._upload(mine[:, 0] - np.int64(first_place))
            logits.index_add_(0, masked_rows, addends[:, :vocabulary])
