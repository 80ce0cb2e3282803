"""Keeps the pool in step with the leases in Redis."""

import asyncio
import logging
from typing import NoReturn

from twinserve_common.registry import Registry
from twinserve_gateway.workers import WorkerPool

_PERIOD_S = 0.5
_log = logging.getLogger(__name__)


async def follow_leases(
    registry: Registry, pool: WorkerPool, model_names: frozenset[str], config_digest: str
) -> NoReturn:
    seen: set[str] = set()
    while True:
        if (leases := await registry.leases()) is not None:
            addresses = {}
            for lease in leases:
                if not lease.model_names & model_names:
                    verdict = f"is ignored: it serves {' or '.join(sorted(lease.model_names))}"
                elif lease.config_digest != config_digest:
                    verdict = "is ignored: its config.json or its version of Twinserve differs"
                else:
                    verdict = f"joins, with fingerprint {lease.fingerprint}"
                    addresses[lease.worker_id] = lease.address
                if lease.worker_id not in seen:
                    _log.info("worker %s at %s %s", lease.worker_id, lease.address, verdict)
            seen = {lease.worker_id for lease in leases}
            await pool.update(addresses)
        await asyncio.sleep(_PERIOD_S)
