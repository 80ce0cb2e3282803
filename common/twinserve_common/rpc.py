"""gRPC servers and channels, set up the same way in every process."""

from collections.abc import Iterable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from twinserve_common.errors import StartupError
from twinserve_common.security import CLUSTER_NAME, ClusterCredentials

MAX_MESSAGE_BYTES = 64 << 20

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(address: str, credentials: ClusterCredentials) -> grpc.aio.Channel:
    """To a worker. Each call on it must pass `credentials.metadata`."""
    options = (
        *_OPTIONS,
        # Workers are reached directly, whatever proxy the environment names for downloads.
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_reconnect_backoff_ms", 1000),
    )
    if credentials.channel_tls is None:
        return grpc.aio.insecure_channel(address, options)
    name = "grpc.ssl_target_name_override", CLUSTER_NAME
    return grpc.aio.secure_channel(address, credentials.channel_tls, (*options, name))


def new_server(
    host: str,
    port: int,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    tls: grpc.ServerCredentials | None = None,
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port. Port 0 picks a free one."""
    # With SO_REUSEPORT, gRPC's default, a second server would silently take half the calls.
    options = *_OPTIONS, ("grpc.so_reuseport", 0)
    server = grpc.aio.server(options=options, interceptors=interceptors)
    try:
        if tls is None:
            return server, server.add_insecure_port(join_address(host, port))
        return server, server.add_secure_port(join_address(host, port), tls)
    except RuntimeError as error:
        raise StartupError(
            f"cannot listen for gRPC on {join_address(host, port)}; is the port in use?"
        ) from error


async def add_health_and_reflection(
    server: grpc.aio.Server, services: Iterable[str]
) -> health.aio.HealthServicer:
    """Lists the fully named `services` by reflection, and reports them as serving."""
    names = list(services)
    servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    for name in names:
        await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return servicer
