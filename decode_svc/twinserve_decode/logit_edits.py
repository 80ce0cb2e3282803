"""Applies a step's shaping to its logits, between the forward graph and the sampling graph.

Each operation is exact and acts on one logit, so a row's result cannot depend on its batch.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from twinserve_decode.shaping import Shaper
from twinserve_engine.devices.interface import Device


def gather_edits(shapers: Sequence[tuple[int, Shaper]]) -> tuple[np.ndarray, np.ndarray]:
    """From each shaper and its row's place among all replicas' rows, to two int32 arrays.

    Edits are [place, token, divisor or addend; edit]. A mask is its place, then its bits.
    """
    counts = [len(shaper.token_ids) for _, shaper in shapers]
    edits = np.empty((4, sum(counts)), np.int32)
    edits[0] = np.repeat(np.array([place for place, _ in shapers], np.int32), counts)
    fields = zip(*((s.token_ids, s.divisors, s.addends) for _, s in shapers), strict=True)
    for row, field in zip(edits[1:], fields, strict=True):
        row[:] = np.frombuffer(b"".join(field), np.int32)
    masks = [
        np.int32(place).tobytes() + bits
        for place, shaper in shapers
        if (bits := shaper.allowed_bits()) is not None
    ]
    words = np.frombuffer(bytearray().join(masks), np.int32)
    return edits, words.reshape(len(masks), -1 if masks else 1)


class LogitEditor:
    def __init__(self, device: Device) -> None:
        self._upload = device.upload
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._addends_of_byte = device.upload(np.where(bits, 0, -np.inf).astype(np.float32))

    def apply(self, logits: Tensor, first_place: int, edits: np.ndarray, masks: np.ndarray) -> None:
        """`logits` are the rows from `first_place` on. Edits for other replicas are skipped."""

        def own(entries: np.ndarray) -> np.ndarray:
            is_own = (entries[0] >= first_place) & (entries[0] < first_place + len(logits))
            return entries if is_own.all() else entries.compress(is_own, axis=1)

        if (edits := own(edits)).size:
            self._edit(logits, edits[0] - np.int64(first_place), edits[1], edits[2:])
        if (masks := own(masks.T).T).size:
            self._mask(logits, masks[:, 0] - np.int64(first_place), masks[:, 1:])

    def _edit(
        self, logits: Tensor, rows: np.ndarray, token_ids: np.ndarray, operands: np.ndarray
    ) -> None:
        cells = self._upload(rows * logits.shape[1] + token_ids)
        divisors, addends = self._upload(np.ascontiguousarray(operands).view(np.float32))
        values = logits.view(-1).index_select(0, cells)
        # One of the two terms is zero. A CPU takes four times as long over torch.where.
        scaled = values.clamp(min=0).div_(divisors).add_(values.clamp_(max=0).mul_(divisors))
        logits.view(-1).scatter_(0, cells, scaled.add_(addends))

    def _mask(self, logits: Tensor, rows: np.ndarray, words: np.ndarray) -> None:
        mask_bytes = self._upload(words.copy().view(np.uint8)).flatten().int()
        addends = self._addends_of_byte.index_select(0, mask_bytes).view(len(rows), -1)
        # One sum for each run of neighbours. A mask is wider than a row, and given such a strided
        # source, a CPU takes several times as long over index_add_.
        breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
        for start, end in pairwise([0, *breaks, len(rows)]):
            run = logits.narrow(0, int(rows[start]), end - start)
            run.add_(addends[start:end, : logits.shape[1]])
