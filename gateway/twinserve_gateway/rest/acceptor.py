"""Takes waiting connections in batches.

uvloop's own server takes one for each turn of the loop. When turns are long, clients and probes
would queue in the kernel and be reset there, instead of being answered or refused.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

_BATCH = 256
_OUT_OF_FILES_PAUSE_S = 0.1


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener, self._new_protocol, self._tls = listener, new_protocol, tls
        self._event_loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._event_loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def _listen(self) -> None:
        if self._listener.fileno() != -1:
            self._event_loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_BATCH):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._event_loop.remove_reader(self._listener.fileno())
                self._event_loop.call_later(_OUT_OF_FILES_PAUSE_S, self._listen)
                return
            self._opening.add(task := asyncio.create_task(self._open(connection)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        with suppress(OSError):  # The client left, or failed its handshake.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._event_loop.connect_accepted_socket(
                self._new_protocol, connection, ssl=self._tls
            )
