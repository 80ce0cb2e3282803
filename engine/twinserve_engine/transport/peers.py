"""Decode's connections to prefill workers. They belong to the event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc

from twinserve_common.rpc import open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_engine.transport.nixl import NixlReader


@dataclass
class Peer:
    channel: grpc.aio.Channel
    # More than one if a worker has restarted at this address.
    lenders: set[bytes] = field(default_factory=set)
    fetches: int = 0
    expiry: asyncio.Task[None] | None = None


class Peers:
    """No one tells decode that a worker has left, so a connection closes once it lies idle."""

    def __init__(
        self, credentials: ClusterCredentials, reader: NixlReader | None, idle_seconds: float = 60
    ) -> None:
        self._credentials = credentials
        self._reader = reader
        self._idle_seconds = idle_seconds
        self._by_address: dict[str, Peer] = {}

    @contextmanager
    def use(self, address: str) -> Iterator[Peer]:
        if address not in self._by_address:
            self._by_address[address] = Peer(open_channel(address, self._credentials))
        peer = self._by_address[address]
        if peer.expiry is not None:
            peer.expiry.cancel()
        peer.fetches += 1
        try:
            yield peer
        finally:
            peer.fetches -= 1
            if not peer.fetches:
                peer.expiry = asyncio.create_task(self._expire(address))

    async def _expire(self, address: str) -> None:
        await asyncio.sleep(self._idle_seconds)
        peer = self._by_address.pop(address)
        if self._reader is not None:
            for lender in peer.lenders:
                self._reader.disconnect(lender)
        await peer.channel.close()
