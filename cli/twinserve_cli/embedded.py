"""Both tiers on one copy of the weights and one pool."""

from twinserve_common.settings import WorkerSettings
from twinserve_decode.tier import DecodeTier
from twinserve_engine.loading import LoadedModel
from twinserve_engine.transport.local import LocalTransport
from twinserve_prefill.tier import PrefillTier


def embed_tiers(loaded: LoadedModel, settings: WorkerSettings) -> tuple[DecodeTier, PrefillTier]:
    """In the order of their turns: decode admits a request, and then prefill can start it."""
    prefill: PrefillTier = PrefillTier(loaded, settings, lambda: decode.scheduler.running > 0)
    decode = DecodeTier(loaded, settings, LocalTransport(prefill.scheduler))
    return decode, prefill
