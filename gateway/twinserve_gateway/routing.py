"""Chooses a decode worker by its free pages and slots, and a prefill worker by the work ahead."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from twinserve_common.prefixes import prefix_digests
from twinserve_gateway.sent_prefixes import BLOCK_TOKENS
from twinserve_gateway.worker_link import Demand, Worker


@dataclass
class Needs:
    """What a request asks of the workers for its next attempt."""

    token_ids: Sequence[int]
    final_length: int
    cache_salt: bytes
    # Set once the request has output, which other weights must not continue.
    fingerprint: str | None = None
    # These have failed it before, and are a last resort.
    shunned: set[Worker] = field(default_factory=set)
    # Set once it has failed: these come before others that are trusted as much.
    refuge: set[Worker] | None = None


@dataclass(frozen=True)
class Route:
    prefill: Worker
    decode: Worker
    # What the attempt is expected to cost them.
    prefill_tokens: int
    decode_pages: int


def choose_route(workers: Collection[Worker], needs: Needs) -> Route | None:
    fit = [
        worker
        for worker in workers
        if worker.is_serving
        and not worker.is_doubted
        and worker.description.context_length >= needs.final_length
        and needs.fingerprint in (None, worker.description.fingerprint)
    ]
    decodes = [worker for worker in with_partners(fit) if "decode" in worker.tiers]
    if not decodes:
        return None
    decode = min(decodes, key=lambda worker: (_distrust(worker, needs), _fullness(worker, needs)))
    if "prefill" in decode.tiers:  # One that hosts both tiers moves no bytes.
        return Route(decode, decode, len(needs.token_ids), _pages(decode, needs))

    digests = prefix_digests(needs.token_ids, needs.cache_salt, BLOCK_TOKENS)
    uncached = {
        worker: len(needs.token_ids) - worker.prefixes.known_tokens(digests)
        for worker in fit
        if "prefill" in worker.tiers
        and worker.description.fingerprint == decode.description.fingerprint
    }

    def cost(worker: Worker) -> tuple[object, ...]:
        # Every gateway breaks a tie the same way, so they agree on a home for each prefix.
        lot = hashlib.sha256(b"".join(digests[:1]) + worker.id.encode()).digest()
        return _distrust(worker, needs), worker.prefill_tokens.total + uncached[worker], lot

    prefill = min(uncached, key=cost)
    prefill.prefixes.add(digests, prefill.tiers["prefill"].pages * prefill.description.page_tokens)
    return Route(prefill, decode, uncached[prefill], _pages(decode, needs))


def with_partners(workers: Collection[Worker]) -> list[Worker]:
    """Those whose fingerprint is found on both tiers."""
    prefill, decode = (
        {worker.description.fingerprint for worker in workers if role in worker.tiers}
        for role in ("prefill", "decode")
    )
    complete = prefill & decode
    return [worker for worker in workers if worker.description.fingerprint in complete]


@contextmanager
def counted(demand: Demand, amount: int) -> Iterator[None]:
    demand.own += amount
    try:
        yield
    finally:
        demand.own -= amount


def _distrust(worker: Worker, needs: Needs) -> tuple[int, bool]:
    return worker.is_late + (worker in needs.shunned), worker not in (needs.refuge or ())


def _pages(worker: Worker, needs: Needs) -> int:
    return -(-len(needs.token_ids) // worker.description.page_tokens)


def _fullness(worker: Worker, needs: Needs) -> float:
    """The share of its scarcer resource that would be taken with this request on it."""
    tier = worker.tiers["decode"]
    pages = worker.decode_pages.total + _pages(worker, needs)
    return max(pages / tier.pages, (worker.decode_slots.total + 1) / tier.slots)
