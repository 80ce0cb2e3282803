"""A worker's place in a cluster: the address that it advertises, and its lease in Redis."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from twinserve_cli.rank import Started
from twinserve_common.errors import StartupError
from twinserve_common.identity import config_digest, model_names
from twinserve_common.model_files import fetch_metadata
from twinserve_common.registry import LEASE_SECONDS, Lease, Registry, redis_host
from twinserve_common.rpc import join_address
from twinserve_common.security import ClusterCredentials, is_loopback, refuse_exposure
from twinserve_common.settings import ClusterSecurity, WorkerEndpoint, WorkerSettings

_WILDCARDS = "", "0.0.0.0", "::"


def check_endpoint(endpoint: WorkerEndpoint, cluster: ClusterSecurity) -> None:
    """Refuses what is wrong or unsafe before anything slow begins."""
    if ClusterCredentials(cluster).token is None and not endpoint.allow_unauthenticated:
        refuse_exposure(endpoint.host, "--cluster-token")
    if endpoint.redis is not None:
        Registry(endpoint.redis, cluster.cluster_token)
    advertised_address(endpoint, endpoint.port)


def advertised_address(endpoint: WorkerEndpoint, port: int) -> str:
    if (given := endpoint.advertise_address) is not None:
        with suppress(ValueError):
            is_bare_ipv6 = given.count(":") > 1 and "[" not in given
            parts = urlsplit(f"//[{given}]" if is_bare_ipv6 else f"//{given}")
            if parts.hostname and parts.hostname not in _WILDCARDS and not parts.path:
                return join_address(parts.hostname, parts.port or port)
        raise StartupError(f"--advertise-address {given} is not a HOST or HOST:PORT to connect to")
    if endpoint.host not in _WILDCARDS:
        return join_address(endpoint.host, port)
    assert endpoint.redis is not None
    return join_address(_host_facing(redis_host(endpoint.redis), endpoint.host), port)


def _host_facing(peer: str, wildcard: str) -> str:
    """This machine's address on the network that leads to `peer`, or else its name."""
    with suppress(OSError):
        family = socket.AF_UNSPEC if wildcard == "::" else socket.AF_INET
        family, kind, _, _, target = socket.getaddrinfo(peer, 6379, family, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)  # On a datagram socket this picks a route, and sends nothing.
            if not is_loopback(host := route.getsockname()[0]):
                return host
    return socket.gethostname()


async def hold_lease(
    endpoint: WorkerEndpoint,
    settings: WorkerSettings,
    started: Started,
    fingerprint: str,
    read_loads: Callable[[], list[dict[str, Any]]],
) -> None:
    """Never returns. A worker that leaves lets its lease lapse."""
    if endpoint.redis is None:
        return await asyncio.Future()
    registry = Registry(endpoint.redis, settings.cluster.cluster_token)
    folder = await asyncio.to_thread(fetch_metadata, settings.model, settings.revision)
    lease = Lease(
        worker_id=started.worker_id,
        address=started.address,
        model_names=model_names(settings.model, endpoint.served_model_name),
        config_digest=config_digest(folder),
        fingerprint=fingerprint,
    )
    while True:
        lease.loads = read_loads()
        await registry.renew(lease)
        await asyncio.sleep(LEASE_SECONDS / 3)
