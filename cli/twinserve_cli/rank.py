"""Makes this process one rank of a worker, for the rest of its life."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import uvloop

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerEndpoint, WorkerSettings


@dataclass(frozen=True)
class Started:
    """What a worker says once it serves."""

    worker_id: str
    address: str
    memory_budget: int


def become_rank(
    role: str, settings: WorkerSettings, endpoint: WorkerEndpoint, report: Callable[..., None]
) -> NoReturn:
    """`report` gets one keyword at a time: `progress`, `started` or `error`."""
    # Until it serves there is nothing to drain, and a container's first process gets no signal
    # that it does not handle.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    gc.disable()  # torch's import makes no garbage, but would be searched for it many times.
    from twinserve_cli.worker import run_worker

    gc.freeze()
    gc.enable()
    status = 1
    try:
        uvloop.run(run_worker(role, settings, endpoint, report))
        status = 0
    except StartupError as error:
        report(error=str(error))
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    # An orderly exit could wait for ever on a device, or on ranks that are gone.
    os._exit(status)
