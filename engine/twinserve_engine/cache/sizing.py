"""Divides the memory left after the weights between KV pages and slots."""

from dataclasses import dataclass

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings
from twinserve_engine.cache.layout import CacheLayout
from twinserve_kernels.batch import PAGE_SIZE

DEFAULT_SLOTS = 256
_DEFAULT_STATE_SHARE = 0.5
_MAX_PAGES = 2**31 // PAGE_SIZE - 1  # Cache rows are int32.


@dataclass(frozen=True)
class Capacity:
    pages: int
    slots: int
    context_length: int


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def plan_capacity(
    layout: CacheLayout, memory: int, max_positions: int, settings: WorkerSettings
) -> Capacity:
    """A default shrinks to fit. A size that the user gave is met, or refused."""
    context = settings.context_length or max_positions
    if context > max_positions:
        raise StartupError(f"--context-length {context} is past the model's {max_positions}")
    affordable_slots = int(memory * _DEFAULT_STATE_SHARE) // max(layout.slot_bytes, 1)
    slots = settings.max_running_requests or max(1, min(DEFAULT_SLOTS, affordable_slots))
    state_bytes = (slots + 1) * layout.slot_bytes
    page_bytes = max(layout.token_bytes, 1) * PAGE_SIZE

    least_tokens = settings.max_total_tokens or settings.context_length or PAGE_SIZE
    pages = -(-least_tokens // PAGE_SIZE)
    if (needed := state_bytes + (pages + 1) * page_bytes) > memory:
        raise StartupError(
            f"not enough memory: a cache for {slots} requests and {least_tokens} tokens needs "
            f"{gigabytes(needed)}, and {gigabytes(memory)} is left after the weights; lower "
            "--max-running-requests, --max-total-tokens or --context-length"
        )
    if settings.max_total_tokens is None:
        useful_pages = slots * -(-context // PAGE_SIZE)
        pages = min((memory - state_bytes) // page_bytes - 1, useful_pages, _MAX_PAGES)
    if settings.context_length and context > pages * PAGE_SIZE:
        raise StartupError(f"--context-length {context} is past --max-total-tokens {least_tokens}")
    return Capacity(pages, slots, min(context, pages * PAGE_SIZE))
