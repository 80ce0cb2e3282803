"""Moves and replicates experts by their load, between the steps of a worker that is serving."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.moe.placement import find_sources, rebalance
from twinserve_engine.moe.recorder import ExpertRecorder
from twinserve_engine.ranks.world import World

# Of a rank's experts, how much is exchanged at once. The cache has taken most other memory.
_PIECE_BYTES = 64 << 20


class ExpertBalancer:
    """Reads the load every `interval` steps, then rebalances one layer after each step, so that
    no stream waits for more than one layer's weights.
    """

    def __init__(self, recorder: ExpertRecorder, world: World, interval: int) -> None:
        self._read_totals = recorder.read_totals
        self._layers = list(recorder.layers.values())
        self._ranks = world.communicator("experts")
        self._move_everywhere = world.share("move experts", self._move)
        self._interval = interval
        # The first reading follows the first real step, which leaves the warm-up out.
        self._steps_left = 1
        self._totals: np.ndarray | None = None
        self._waiting: deque[tuple[int, np.ndarray]] = deque()

    def after_step(self) -> None:
        """For the engine thread of the leading rank."""
        self._steps_left -= 1
        if self._waiting:
            index, counts = self._waiting.popleft()
            old = self._layers[index].placement
            if not np.array_equal(new := rebalance(old, counts), old):
                self._move_everywhere(np.array([index], np.int32), new)
        elif self._steps_left <= 0:
            earlier, self._totals = self._totals, self._read_totals()
            self._steps_left = self._interval
            if earlier is not None:
                self._waiting.extend(enumerate(self._totals - earlier))

    def _move(self, index: np.ndarray, placement: np.ndarray) -> None:
        """Queued on the device like a step, so earlier steps see none of it and later ones all."""
        layer, topology = self._layers[index.item()], self._ranks.topology
        held, width = placement.shape[1], topology.expert_width
        # By rank, this rank's slots that go there or come from there. Where a group divides its
        # experts' channels, each rank trades with those that hold the same channels.
        sent: list[list[int]] = [[] for _ in range(topology.size)]
        received: list[list[int]] = [[] for _ in range(topology.size)]
        for source, target in find_sources(layer.placement, placement):
            sender, receiver = (
                slot // held * width.size + width.index for slot in (source, target)
            )
            if sender == topology.rank:
                sent[receiver].append(source % held)
            if receiver == topology.rank:
                received[sender].append(target % held)
        for tensor in layer.expert_tensors:
            for piece in tensor.flatten(1).view(torch.uint8).split(_PIECE_BYTES // held, dim=1):
                self._exchange(piece, sent, received)
        layer.adopt(placement)

    def _exchange(self, slots: Tensor, sent: list[list[int]], received: list[list[int]]) -> None:
        scope = self._ranks.topology.everyone.scope
        leaving = slots[[slot for rank in sent for slot in rank]]
        arrived = self._ranks.all_to_all(leaving, scope, [*map(len, sent)], [*map(len, received)])
        slots[[slot for rank in received for slot in rank]] = arrived
