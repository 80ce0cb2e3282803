"""Everything that the gateway has counted since it started."""

from collections import deque

from twinserve_common.telemetry.histogram import Histogram, decades

REFUSALS = "invalid", "unauthenticated", "overloaded", "unavailable", "internal"
FAILOVERS = "prefill", "decode", "handoff", "drain"
FINISHES = "stop", "length", "tool_calls", "abort"


class Totals:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.finishes = dict.fromkeys(FINISHES, 0)
        self.refusals = dict.fromkeys(REFUSALS, 0)
        self.failovers = dict.fromkeys(FAILOVERS, 0)
        self.queue_seconds = Histogram(decades(-3, 3))
        self.first_token_seconds = Histogram(decades(-3, 3))
        self.between_tokens_seconds = Histogram(decades(-3, 2))
        self.whole_seconds = Histogram(decades(-2, 3))
        # `History` empties it every second.
        self.latest_first_token_seconds: deque[float] = deque(maxlen=1024)
