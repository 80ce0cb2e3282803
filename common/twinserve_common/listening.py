"""Sockets for HTTP servers, bound before anything slow begins."""

import socket

from twinserve_common.errors import StartupError
from twinserve_common.rpc import join_address

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"cannot listen for HTTP on {join_address(host, port)}: {reason}"
        ) from error


def listen_if_asked(host: str, port: int | None) -> socket.socket | None:
    return None if port is None else listen(host, port)
