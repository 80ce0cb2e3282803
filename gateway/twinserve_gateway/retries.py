"""One budget of retries for all choices of a request, which may be what kills its workers."""

import asyncio

from twinserve_gateway.errors import UnavailableError
from twinserve_gateway.worker_link import Worker

# The pause before each retry.
_PAUSES_S = (0.0, 0.2, 0.8)


class Retries:
    def __init__(self) -> None:
        self.spent = 0
        self.shunned: set[Worker] = set()
        # Where the latest retry went. Failed choices all go there, so it risks one pair of workers.
        self.refuge: set[Worker] = set()

    async def spend(self, spent_before: int, suspects: set[Worker], error: str) -> None:
        """`spent_before` is from when the attempt began. Those that ran together fail as one."""
        if spent_before == self.spent:
            if self.spent == len(_PAUSES_S):
                raise UnavailableError(f"gave up after {self.spent + 1} attempts: {error}")
            self.spent += 1
            self.refuge.clear()
        self.shunned |= suspects
        await asyncio.sleep(_PAUSES_S[self.spent - 1])
