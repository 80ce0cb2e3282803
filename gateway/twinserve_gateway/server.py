"""Puts a gateway together, and runs it on the caller's event loop."""

import asyncio
import gc
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import NoReturn, Self

import grpc

from twinserve_common.identity import config_digest, model_names
from twinserve_common.listening import listen, listen_if_asked
from twinserve_common.model_files import fetch_metadata
from twinserve_common.registry import Registry
from twinserve_common.rpc import new_server
from twinserve_common.security import ClusterCredentials, RequireKey, read_identity
from twinserve_common.settings import GatewaySettings
from twinserve_common.tasks import in_daemon_thread
from twinserve_common.tokenizer.base import Tokenizer
from twinserve_common.tokenizer.load import load_tokenizer, read_eos_ids
from twinserve_gateway.access import NO_API_KEY, Access
from twinserve_gateway.admission import Admission
from twinserve_gateway.core import Core
from twinserve_gateway.discovery import follow_leases
from twinserve_gateway.grpc_front import GrpcFront
from twinserve_gateway.planner import Planner
from twinserve_gateway.rest.front import RestFront
from twinserve_gateway.sampling import read_sampling_defaults
from twinserve_gateway.telemetry.monitor import Monitor
from twinserve_gateway.workers import WorkerPool

# How long clients have to read the error that ends their streams.
_STOP_GRACE_S = 0.5
_DRAIN_POLL_S = 0.05


class Gateway:
    @classmethod
    async def open(cls, settings: GatewaySettings, exports_workers: bool = False) -> Self:
        """Reads the model's files off the loop, which must stay free to act on Ctrl-C."""
        return cls(
            settings, *await in_daemon_thread(lambda: _read_model(settings)), exports_workers
        )

    def __init__(
        self,
        settings: GatewaySettings,
        folder: Path,
        tokenizer: Tokenizer | None,
        planner: Planner,
        exports_workers: bool,
    ) -> None:
        access, credentials = Access(settings), ClusterCredentials(settings.cluster)
        identity = read_identity(settings.tls_cert, settings.tls_key, "--tls-cert and --tls-key")
        self.model_name = settings.served_model_name or settings.model
        self.pool = WorkerPool(credentials, settings.worker_wait_timeout)
        monitor = Monitor(self.model_name, self.pool, exports_workers)
        guard = RequireKey(access.api_keys, NO_API_KEY, monitor.count_wrong_key)
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(listen(settings.host, settings.port))
            if metrics_listener := listen_if_asked(settings.host, settings.metrics_port):
                on_failure.enter_context(metrics_listener)
            grpc_server, grpc_port = new_server(
                settings.host,
                settings.grpc_port,
                [guard] if access.api_keys else [],
                identity and grpc.ssl_server_credentials([identity]),
            )
            on_failure.pop_all()

        self.port: int = listener.getsockname()[1]
        self.grpc_port = grpc_port
        self.has_tokenizer = tokenizer is not None
        self.can_chat = tokenizer is not None and tokenizer.chat_template is not None

        self._settings, self._folder = settings, folder
        self._admission = Admission(settings.max_queued_requests, self.pool.window)
        self.pool.on_change = self._admission.fill_windows
        self._core = Core(self.model_name, planner, self.pool, access, self._admission, monitor)
        self._monitoring = monitor.running(metrics_listener)
        self._cleanup = AsyncExitStack()
        self._rest = RestFront(listener, self._core, settings)
        self._grpc = GrpcFront(grpc_server, self._core)
        self._is_stopped = False

    async def start(self, *, owns_process: bool = False) -> None:
        """Workers come from `pool.update`, or from `follow`."""
        if owns_process:
            # A full collection would otherwise walk every library's objects in mid-stream.
            gc.freeze()
        await self._cleanup.enter_async_context(self._monitoring)
        await self._grpc.start()

    async def follow(self, registry: Registry) -> NoReturn:
        names = model_names(self._settings.model, self._settings.served_model_name)
        await follow_leases(registry, self.pool, names, config_digest(self._folder))

    async def drain(self) -> None:
        """Refuses new requests, and gives open ones until --drain-timeout. Follow with `stop`."""
        self._admission.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                while not self._admission.is_idle or self._rest.is_replying:
                    await asyncio.sleep(_DRAIN_POLL_S)

    async def stop(self) -> None:
        """Ends open requests with an error, and frees the ports."""
        if self._is_stopped:
            return
        self._is_stopped = True
        await self.pool.close()
        await asyncio.gather(self._rest.stop(_STOP_GRACE_S), self._grpc.stop(_STOP_GRACE_S))
        await self._cleanup.aclose()
        self._core.close()


def _read_model(settings: GatewaySettings) -> tuple[Path, Tokenizer | None, Planner]:
    folder = fetch_metadata(settings.model, settings.revision)
    tokenizer = load_tokenizer(folder)
    eos_ids = read_eos_ids(folder, tokenizer)
    return folder, tokenizer, Planner(tokenizer, eos_ids, read_sampling_defaults(folder))
