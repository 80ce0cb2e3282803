"""Where workers announce themselves: leases in Redis, which no request ever waits for."""

import hmac
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis.asyncio as redis
from pydantic import BaseModel, ValidationError
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from twinserve_common.errors import StartupError

LEASE_SECONDS = 3
INDEX_KEY = "twinserve:workers"
_TIMEOUT_S = 2.0
# A copied lease stops working after this long. It is also how far the clocks may differ.
_SIGNATURE_SECONDS = 600
_log = logging.getLogger(__name__)


class Lease(BaseModel):
    worker_id: str
    address: str
    model_names: frozenset[str]
    config_digest: str
    fingerprint: str
    # For operators. Gateways ask the workers, which is fresher.
    loads: list[dict[str, str | int]] = []
    signed_at: float = 0


def lease_key(worker_id: str) -> str:
    return f"twinserve:worker:{worker_id}"


def redis_host(url: str) -> str:
    """The only part of the URL that may be printed."""
    try:
        parts = urlsplit(url)
        # An unescaped password can end up in any part. Reading the port checks it.
        is_whole = "@" not in parts.path + parts.query + parts.fragment and parts.port != 0
        if parts.scheme in ("redis", "rediss") and parts.hostname and is_whole:
            return parts.hostname
    except ValueError:
        pass
    raise StartupError(
        "--redis must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] or rediss://..., "
        "with the password percent-encoded"
    )


class Registry:
    """An outage is logged, and never raised."""

    def __init__(self, url: str, cluster_token: str | None) -> None:
        self._host = redis_host(url)
        self._key = (cluster_token or "").encode()
        try:
            self._redis: Any = redis.from_url(
                url,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), retries=1),
            )
            self._redis.connection_pool.make_connection()  # Checks the options; opens nothing.
        except (TypeError, ValueError):
            raise StartupError("--redis has an option that redis-py does not take") from None
        self._is_down = False
        self._refused: set[str] = set()

    async def renew(self, lease: Lease) -> None:
        body = lease.model_copy(update={"signed_at": time.time()}).model_dump_json().encode()
        with self._surviving_outages():
            commands = self._redis.pipeline(transaction=False)
            commands.set(
                lease_key(lease.worker_id), b"%b %b" % (self._sign(body), body), LEASE_SECONDS
            )
            commands.sadd(INDEX_KEY, lease.worker_id)
            await commands.execute()

    async def leases(self) -> list[Lease] | None:
        """Those signed with this cluster's token, or None during an outage."""
        with self._surviving_outages():
            ids = list(await self._redis.smembers(INDEX_KEY))
            names = [each.decode(errors="replace") for each in ids]
            values = await self._redis.mget(map(lease_key, names)) if ids else []
            # A worker that renews just now is listed again by its next renewal.
            if expired := [i for i, value in zip(ids, values, strict=True) if value is None]:
                await self._redis.srem(INDEX_KEY, *expired)
            leases = {n: self._open(value) for n, value in zip(names, values, strict=True) if value}
            refused = {name for name, lease in leases.items() if lease is None}
            for name in refused - self._refused:
                _log.warning("ignoring lease %.40r: its --cluster-token or its clock differs", name)
            self._refused = refused
            return [lease for lease in leases.values() if lease is not None]
        return None

    async def close(self) -> None:
        await self._redis.aclose()

    def _sign(self, body: bytes) -> bytes:
        return hmac.new(self._key, body, "sha256").hexdigest().encode()

    def _open(self, value: bytes) -> Lease | None:
        signature, _, body = value.partition(b" ")
        if not hmac.compare_digest(signature, self._sign(body)):
            return None
        try:
            lease = Lease.model_validate_json(body)
        except ValidationError:
            return None
        return lease if abs(time.time() - lease.signed_at) < _SIGNATURE_SECONDS else None

    @contextmanager
    def _surviving_outages(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if not self._is_down:
                # Not its message, in which a server can quote the command that held the password.
                _log.warning("cannot use Redis at %s (%s)", self._host, type(error).__name__)
            self._is_down = True
        else:
            if self._is_down:
                _log.warning("Redis at %s is back", self._host)
            self._is_down = False
