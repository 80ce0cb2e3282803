"""The last two minutes of this gateway's token rate and time to first token."""

import asyncio
from collections import deque
from dataclasses import dataclass
from statistics import median_high
from time import monotonic
from typing import NoReturn

from twinserve_gateway.telemetry.totals import Totals

_SECONDS = 120


@dataclass(frozen=True)
class Second:
    output_tokens: float
    prompt_tokens: float
    # Of the first tokens that came in it, if any.
    median_ttft_ms: float | None


class History:
    def __init__(self, totals: Totals) -> None:
        self.seconds: deque[Second] = deque(maxlen=_SECONDS)
        self._totals = totals

    async def keep(self) -> NoReturn:
        totals = self._totals
        while True:
            since, generated, prompted = monotonic(), totals.generated_tokens, totals.prompt_tokens
            await asyncio.sleep(1)
            elapsed, waits = monotonic() - since, totals.latest_first_token_seconds
            self.seconds.append(
                Second(
                    round((totals.generated_tokens - generated) / elapsed, 1),
                    round((totals.prompt_tokens - prompted) / elapsed, 1),
                    round(1000 * median_high(waits), 1) if waits else None,
                )
            )
            waits.clear()
