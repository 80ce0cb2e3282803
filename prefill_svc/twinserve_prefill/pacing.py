"""Sizes chunks by time, for when running streams wait their turn on the same device."""

_FIRST_STEP_WORK = 32.0
# However slow the machine, prompts must advance.
_LEAST_WORK = 8.0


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
