"""The program that the launcher starts for each worker.

It reads one JSON line of orders from standard input, and reports in JSON lines on standard output.
The end of standard input means that the launcher is gone, however it died.
"""

import json
import os
import sys
import threading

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

    from twinserve_cli.worker import run_worker

    try:
        uvloop.run(
            run_worker(
                orders["role"],
                WorkerSettings(**orders["settings"]),
                on_progress=lambda text: report(progress=text),
                on_ready=lambda port: report(port=port),
            )
        )
    except StartupError as error:
        report(error=str(error))


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
