"""Sizes chunks by time, for when running streams wait their turn on the same device."""

import math
from dataclasses import dataclass

_FIRST_STEP_WORK = 32.0
# However slow the machine, prompts must advance.
_LEAST_WORK = 8.0


@dataclass(frozen=True)
class WorkModel:
    """Counts work in tokens at position 0. Attention makes later tokens dearer."""

    # The position at which a token costs double.
    doubling_position: float = math.inf

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self.doubling_position)

    def tokens_within(self, start: int, wanted: int, work: float) -> int:
        """Errs low, by pricing every token as the dearest one that could be taken."""
        most = min(wanted, work)
        return int(min(most, work / (1 + (start + most) / self.doubling_position)))


class Pacer:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self.work_limit = _FIRST_STEP_WORK

    def record(self, work: float, seconds: float) -> None:
        """Part of a step's time is fixed, so scaling a quick step up never overshoots."""
        fitting = work * self._step_seconds / max(seconds, 1e-6)
        if seconds > self._step_seconds:
            self.work_limit = max(fitting, _LEAST_WORK)
        else:
            self.work_limit = max(fitting, self.work_limit)
