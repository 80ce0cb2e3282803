"""How many tokens each expert got over a stretch of time.

The layers count in every step and are never cleared. A record is the difference between two
readings, so starting one changes no captured step, and leaves out whatever ran before.
"""

from collections.abc import Mapping

import numpy as np
import torch

from twinserve_engine.moe.block import Moe
from twinserve_engine.ranks.world import World


class ExpertRecorder:
    """For the engine thread of the leading rank. Counts are [expert layers, experts]."""

    def __init__(self, layers: Mapping[str, Moe], world: World) -> None:
        self.layers = layers
        self._ranks = world.communicator("experts")
        self.read_totals = world.share("read expert counts", self._sum_over_ranks)
        self._at_start: np.ndarray | None = None
        self._stopped_record = np.zeros([len(layers), len(next(iter(layers.values())).counts)], int)

    @property
    def is_recording(self) -> bool:
        return self._at_start is not None

    def start(self) -> None:
        self._at_start = self.read_totals()

    def stop(self) -> None:
        self._stopped_record, self._at_start = self.record(), None

    def record(self) -> np.ndarray:
        if self._at_start is None:
            return self._stopped_record
        return self.read_totals() - self._at_start

    def _sum_over_ranks(self) -> np.ndarray:
        """Waits for the steps that are queued on the device."""
        counts = torch.stack([layer.counts for layer in self.layers.values()])
        if (everyone := self._ranks.topology.everyone).size > 1:
            self._ranks.all_reduce(counts, everyone.scope)
        return counts.cpu().numpy()
