"""Keys, tokens and certificates, on both the public side and between tiers."""

import hmac
import ipaddress
import ssl
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import grpc

from twinserve_common.errors import StartupError
from twinserve_common.settings import ClusterSecurity

# Workers are reached by address, so every tier's certificate carries this DNS name instead.
CLUSTER_NAME = "twinserve"
_PROBE_PREFIX = "/grpc.health.v1.Health/"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_exposure(host: str, flag: str) -> None:
    """For a server that has no secret, and has not been allowed to go without."""
    if not is_loopback(host):
        raise StartupError(
            f"--host {host} would be open to anyone who can reach it; set {flag}, "
            "or pass --allow-unauthenticated"
        )


def check_secret(flag: str, secret: str) -> None:
    if not secret or not all("!" <= character <= "~" for character in secret):
        raise StartupError(f"{flag} must be visible ASCII characters, with no space or line break")


def matching_key(authorization: str | None, keys: Iterable[str]) -> str | None:
    """The key that an Authorization header bears, compared in constant time."""
    scheme, _, given = (authorization or "").partition(" ")
    borne = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    return next((key for key in keys if hmac.compare_digest(borne, key.encode())), None)


def refusing(code: grpc.StatusCode, reason: str) -> grpc.RpcMethodHandler:
    async def refuse(requests: object, context: grpc.aio.ServicerContext) -> None:
        await context.abort(code, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)


class RequireKey(grpc.aio.ServerInterceptor):
    """Refuses every call but health checks unless it bears one of the keys."""

    def __init__(
        self, keys: Iterable[str], refusal: str, on_refusal: Callable[[], None] = lambda: None
    ) -> None:
        self._on_refusal = on_refusal
        self._keys = tuple(keys)
        self._refuse = refusing(grpc.StatusCode.UNAUTHENTICATED, refusal)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        authorization = dict(details.invocation_metadata or ()).get("authorization")
        if details.method.startswith(_PROBE_PREFIX) or matching_key(authorization, self._keys):
            return await continuation(details)
        self._on_refusal()
        return self._refuse


def read_identity(
    certificate: str | None, key: str | None, flags: str
) -> tuple[bytes, bytes] | None:
    """A private key and its certificate chain, in the order that gRPC takes them."""
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise StartupError(f"{flags} go together")
    try:
        # gRPC would report a bad pair only as a port that cannot be bound.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartupError(f"{flags}: cannot load {certificate} with {key}: {error}") from error
    return Path(key).read_bytes(), Path(certificate).read_bytes()


class ClusterCredentials:
    """What the tiers show each other: a token on every call, and certificates on connecting."""

    def __init__(self, settings: ClusterSecurity) -> None:
        self.token = token = settings.cluster_token
        self.metadata: tuple[tuple[str, str], ...] = ()
        self.interceptors: list[grpc.aio.ServerInterceptor] = []
        if token is not None:
            check_secret("--cluster-token", token)
            self.metadata = (("authorization", f"Bearer {token}"),)
            self.interceptors = [RequireKey([token], "the --cluster-token differs")]
        self.server_tls = self.channel_tls = None
        flags = "--cluster-tls-cert, --cluster-tls-key and --cluster-tls-ca"
        identity = read_identity(settings.cluster_tls_cert, settings.cluster_tls_key, flags)
        if (identity is None) != (settings.cluster_tls_ca is None):
            raise StartupError(f"{flags} go together")
        if identity and settings.cluster_tls_ca:
            try:
                ssl.create_default_context(cafile=settings.cluster_tls_ca)
            except OSError as error:
                raise StartupError(f"cannot load {settings.cluster_tls_ca}: {error}") from error
            roots = Path(settings.cluster_tls_ca).read_bytes()
            self.server_tls = grpc.ssl_server_credentials([identity], roots, True)
            self.channel_tls = grpc.ssl_channel_credentials(roots, *identity)
