"""The program that the launcher starts for each rank of each worker.

It reads one JSON line of orders from standard input, and reports in JSON lines on standard output.
The end of standard input means that the launcher is gone, however it died.
"""

import json
import os
import sys
import threading
import traceback

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings


def main() -> None:
    # Whatever libraries print must not mix with the reports.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_launcher, daemon=True).start()

    def report(**message: object) -> None:
        print(json.dumps(message), file=reports)

    import uvloop
    from pydantic import TypeAdapter

    from twinserve_cli.worker import run_worker

    settings = TypeAdapter(WorkerSettings).validate_python(orders["settings"])
    try:
        uvloop.run(
            run_worker(
                orders["role"],
                settings,
                on_progress=lambda text: report(progress=text),
                on_ready=lambda port: report(port=port),
            )
        )
    except StartupError as error:
        report(error=str(error))
    except Exception:
        traceback.print_exc()
    # An orderly exit could wait for ever on a device, or on ranks that are gone.
    os._exit(1)


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
