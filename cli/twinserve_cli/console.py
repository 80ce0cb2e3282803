"""What a person sees while `twinserve serve` starts."""

import json
import shlex
import time

from rich.console import Console
from rich.text import Text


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
            self._console.print(f"{worker}: {phase}")
        self._phases[worker] = progress
        self._status.update(Text("\n  ".join(map(": ".join, self._phases.items()))))

    def close(self) -> None:
        self._status.stop()

    def announce(
        self, url: str, grpc_address: str, route: str, body: dict[str, object], needs_key: bool
    ) -> None:
        key = '-H "Authorization: Bearer $TWINSERVE_API_KEY" ' if needs_key else ""
        self.close()
        print(
            f"Ready in {time.monotonic() - self._started:.0f} s at {url} (gRPC: {grpc_address})\n"
            f"curl {url}{route} {key}-H 'Content-Type: application/json' "
            f"-d {shlex.quote(json.dumps(body))}",
            flush=True,
        )
