"""gRPC servers and channels, set up the same way in every process."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from twinserve_common.errors import StartupError
from twinserve_common.security import CLUSTER_NAME, ClusterCredentials, refusing

MAX_MESSAGE_BYTES = 64 << 20
# Metadata that names the process a call is meant for.
WORKER_ID_KEY = "twinserve-worker-id"

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
# Ends the calls of a frozen or cut-off peer. gRPC answers pings however busy Python is.
_PINGS = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(address: str, credentials: ClusterCredentials) -> grpc.aio.Channel:
    """To a worker. Each call on it must pass `credentials.metadata`."""
    options = (
        *_OPTIONS,
        # Workers are reached directly, whatever proxy the environment names for downloads.
        ("grpc.enable_http_proxy", 0),
        *_PINGS,
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.min_reconnect_backoff_ms", 5000),  # In fact, the time allowed for connecting.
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
    pings_clients: bool = False,
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port. Port 0 picks a free one."""
    # With SO_REUSEPORT, gRPC's default, a second server would silently take half the calls.
    options = [*_OPTIONS, ("grpc.so_reuseport", 0)]
    # By default, a client that pings during a long silent call loses its whole connection.
    options += [("grpc.http2.max_ping_strikes", 0), *(_PINGS if pings_clients else ())]
    server = grpc.aio.server(options=options, interceptors=interceptors)
    try:
        if tls is None:
            return server, server.add_insecure_port(join_address(host, port))
        return server, server.add_secure_port(join_address(host, port), tls)
    except RuntimeError as error:
        raise StartupError(
            f"cannot listen for gRPC on {join_address(host, port)}; is the port in use?"
        ) from error


class RequireWorkerId(grpc.aio.ServerInterceptor):
    """Refuses calls that are meant for an earlier process on this port."""

    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._refuse = refusing(grpc.StatusCode.UNAVAILABLE, "another process has taken its port")

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        if dict(details.invocation_metadata or ()).get(WORKER_ID_KEY) in (None, self._worker_id):
            return await continuation(details)
        return self._refuse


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
