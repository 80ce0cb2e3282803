"""A worker's metrics. They follow from its description, so a gateway can export them for it."""

from twinserve.v1.worker_pb2 import DescribeResponse, PrefillTotals, TierLoad
from twinserve_common.telemetry.metrics import Scrape


def pool_usage(worker: DescribeResponse, tier: TierLoad) -> tuple[float, float]:
    """The shares of the pages and of the slots that requests hold, on either tier of the worker."""
    return 1 - worker.free_pages / tier.pages, 1 - worker.free_slots / tier.slots


def add_worker_metrics(scrape: Scrape, description: DescribeResponse, **labels: str) -> None:
    for tier in description.tiers:
        _add_tier(scrape, description, tier, {**labels, "role": tier.role})


def _add_tier(
    scrape: Scrape, worker: DescribeResponse, tier: TierLoad, labels: dict[str, str]
) -> None:
    pages, slots = pool_usage(worker, tier)
    gauges = [
        ("vllm:num_requests_running", "Requests being computed.", tier.running),
        (
            "vllm:num_requests_waiting",
            "Requests that await memory or the other tier.",
            tier.waiting,
        ),
        ("vllm:kv_cache_usage_perc", "KV pages that requests hold, from 0 to 1.", pages),
        ("twinserve:state_slot_usage_perc", "State slots in use, from 0 to 1.", slots),
    ]
    if worker.HasField("expert_load_imbalance"):
        meaning = "The busiest rank's expert tokens over the mean rank's."
        gauges.append(("twinserve:expert_load_imbalance", meaning, worker.expert_load_imbalance))
    for name, meaning, value in gauges:
        scrape.gauge(name, meaning, value, **labels)

    totals = worker.prefill_totals if tier.role == "prefill" else PrefillTotals()
    for name, meaning, value in (
        (
            "vllm:num_preemptions_total",
            "Requests handed back for lack of memory.",
            tier.preemptions,
        ),
        ("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", totals.queried_tokens),
        ("vllm:prefix_cache_hits_total", "Prompt tokens found.", totals.cached_tokens),
        ("twinserve:handoff_bytes_total", "Cache bytes sent to decode.", totals.handoff_bytes),
    ):
        scrape.counter(name, meaning, value, **labels)
    if tier.role == "prefill":
        meaning = "From a prompt's last chunk being computed until decode has all of its cache."
        scrape.histogram("twinserve:handoff_seconds", meaning, totals.handoff_seconds, **labels)
