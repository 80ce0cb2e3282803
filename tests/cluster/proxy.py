"""A loopback relay that can drop some connections' traffic without closing them."""

import select
import socket
import threading
from contextlib import suppress

import psutil


class Proxy:
    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._cut_ports = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_off(self, *pids):
        """The connections that these processes have now."""
        for pid in pids:
            self._cut_ports |= {each.laddr.port for each in psutil.Process(pid).net_connections()}

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, (_, port) = self._listener.accept()
                self._cut_ports.discard(port)
                threading.Thread(target=self._relay, args=(client, port), daemon=True).start()

    def _relay(self, client, port):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._target_port)) as server,
        ):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if port not in self._cut_ports:
                        (server if source is client else client).sendall(data)
