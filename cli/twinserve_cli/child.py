"""The program that the launcher starts for each rank of each worker.

It reads one JSON line of orders from standard input, and reports in JSON lines on standard output.
The end of standard input means that the launcher is gone, however it died.
"""

import json
import os
import sys
import threading
from dataclasses import asdict

from pydantic import TypeAdapter

from twinserve_cli.processes import WorkerSpec
from twinserve_cli.rank import become_rank
from twinserve_common.telemetry.logs import set_up_logs


def main() -> None:
    # Whatever libraries print must not mix with the reports.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_launcher, daemon=True).start()

    def report(**message: object) -> None:
        print(json.dumps(message, default=asdict), file=reports)

    spec = TypeAdapter(WorkerSpec).validate_python(orders)
    set_up_logs(spec.settings.logs, spec.role)
    become_rank(spec.role, spec.settings, spec.endpoint, report)


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
