"""Puts a worker's tiers together, with no network."""

from collections.abc import Callable
from functools import partial

from twinserve_common.settings import WorkerSettings
from twinserve_decode import runner as decode_runner
from twinserve_decode.tier import DecodeTier
from twinserve_engine.blueprint import DeclareBoundaries
from twinserve_engine.devices.interface import Device
from twinserve_engine.loading import LoadedModel, load_model
from twinserve_engine.transport.local import LocalTransport
from twinserve_prefill import runner as prefill_runner
from twinserve_prefill.tier import PrefillTier


def boundaries_of(role: str) -> list[DeclareBoundaries]:
    runners = {"prefill": prefill_runner, "decode": decode_runner}
    return [each.declare_boundaries for tier, each in runners.items() if role in (tier, "embedded")]


def load_for_role(
    role: str,
    settings: WorkerSettings,
    report: Callable[[str], None] = lambda progress: None,
    device: Device | None = None,
) -> LoadedModel:
    rehearsal = partial(rehearse, role, settings)
    return load_model(settings, report, rehearsal, device, role != "decode", boundaries_of(role))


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
        decode_runner.DecodeRunner(loaded, largest_graph=0)
