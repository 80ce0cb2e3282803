"""What a person sees while a command starts."""

import json
import logging
import shlex
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from twinserve_cli.rank import Started
from twinserve_common.rpc import join_address
from twinserve_common.settings import GatewaySettings

if TYPE_CHECKING:
    from twinserve_gateway.server import Gateway

_log = logging.getLogger(__name__)


class StartupDisplay:
    """A live line per worker on a terminal. In a log, one line for each new phase."""

    def __init__(self, model: str) -> None:
        self._started = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._phases: dict[str, str] = {}
        self._status = self._console.status(Text(f"starting {model}"))
        self._status.start()

    def show(self, worker: str, progress: str) -> None:
        phase = progress.partition(",")[0]
        if not self._console.is_terminal and not self._phases.get(worker, "").startswith(phase):
            _log.info("%s: %s", worker, phase)
        self._phases[worker] = progress
        self._status.update(Text("\n  ".join(map(": ".join, self._phases.items()))))

    def close(self) -> None:
        self._status.stop()

    def announce_worker(self, role: str, started: Started) -> None:
        self._announce(f"{started.address} ({role} worker {started.worker_id})")

    def announce_gateway(self, gateway: "Gateway", settings: GatewaySettings) -> None:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"{'https' if settings.tls_cert else 'http'}://{join_address(host, gateway.port)}"
        key = '-H "Authorization: Bearer $TWINSERVE_API_KEY" ' if settings.api_key else ""
        route, body = _example_request(gateway)
        self._announce(
            f"{url} (gRPC: {join_address(host, gateway.grpc_port)})\n"
            f"curl {url}{route} {key}-H 'Content-Type: application/json' "
            f"-d {shlex.quote(json.dumps(body))}"
        )

    def _announce(self, where: str) -> None:
        self.close()
        print(f"Ready in {time.monotonic() - self._started:.0f} s at {where}", flush=True)


def _example_request(gateway: "Gateway") -> tuple[str, dict[str, object]]:
    model = gateway.model_name
    if gateway.can_chat:
        messages = [{"role": "user", "content": "Hello!"}]
        return "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 64}
    prompt = "Once upon a time" if gateway.has_tokenizer else [1, 2, 3]
    return "/v1/completions", {"model": model, "prompt": prompt, "logprobs": 0, "max_tokens": 8}
