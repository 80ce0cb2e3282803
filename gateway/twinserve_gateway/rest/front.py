"""Runs the routes under uvicorn, on a loop and a socket that belong to someone else."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from twinserve_common.settings import GatewaySettings
from twinserve_gateway.core import Core
from twinserve_gateway.rest.acceptor import Acceptor
from twinserve_gateway.rest.observed import Observed
from twinserve_gateway.rest.routes import build_app

# Longer than clients and proxies keep an idle connection, so they never reuse one as it closes.
_KEEP_ALIVE_S = 120


class RestFront:
    """Answers from the moment it is made, so probes get a 503 while the workers load."""

    def __init__(self, listener: socket.socket, core: Core, settings: GatewaySettings) -> None:
        self._server = _ServerWithoutSignals(
            uvicorn.Config(
                Observed(build_app(core), core.monitor),
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        (config := self._server.config).load()
        new_protocol = partial(
            HttpToolsProtocol, config=config, server_state=self._server.server_state, app_state={}
        )
        self._acceptor = Acceptor(listener, new_protocol, config.ssl)
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))

    @property
    def is_replying(self) -> bool:
        """A slow client may still be reading what the workers have long finished."""
        state = self._server.server_state
        unsent = (connection.transport.get_write_buffer_size() for connection in state.connections)
        return bool(state.tasks) or any(unsent)

    async def stop(self, grace_s: float) -> None:
        self._acceptor.close()
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        # These clients have stopped reading or writing, and uvicorn would wait for them.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving


class _ServerWithoutSignals(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
