"""Puts a worker's tiers together, with no network."""

from twinserve_common.settings import WorkerSettings
from twinserve_decode.runner import DecodeRunner
from twinserve_decode.tier import DecodeTier
from twinserve_engine.loading import LoadedModel
from twinserve_engine.transport.local import LocalTransport
from twinserve_prefill.tier import PrefillTier


def embed_tiers(loaded: LoadedModel, settings: WorkerSettings) -> tuple[DecodeTier, PrefillTier]:
    """On one pool, in the order of their turns: decode admits a request, then prefill starts it."""
    prefill: PrefillTier = PrefillTier(loaded, settings, lambda: decode.scheduler.running > 0)
    decode = DecodeTier(loaded, settings, LocalTransport(prefill.scheduler))
    return decode, prefill


def rehearse(role: str, settings: WorkerSettings, loaded: LoadedModel) -> None:
    """Runs the largest steps of a worker's tiers, which warm up as they are built."""
    if role != "decode":
        PrefillTier(loaded, settings)
    if role != "prefill":
        DecodeRunner(loaded, largest_graph=0)
