"""The `twinserve` command. A service is imported only inside the command that runs it."""

import os
import secrets
import sys

import typer
import uvloop

from twinserve_cli import options
from twinserve_cli.options import ROLES, Flags, gateway_settings, takes, worker_settings
from twinserve_common.errors import StartupError

app = typer.Typer(
    help="Serve language models with prefill and decode on separate tiers. "
    "Every flag is also a variable: --tp-size is TWINSERVE_TP_SIZE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_WORKER = options.SOURCE, options.MODEL, options.CAPACITY, options.PARALLELISM, options.RANKS


@app.callback()
def quieten_grpc() -> None:
    # It otherwise logs every peer that stops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@app.command()
@takes(
    options.LOCAL_WORKERS,
    options.GATEWAY,
    options.ACCESS,
    options.EXPOSURE,
    options.CLUSTER_SECURITY,
    *_WORKER,
    options.TIER_PARALLELISM,
)
def serve(flags: Flags) -> None:
    """Run the gateway and both tiers on this machine.

    One worker hosts both tiers, unless --prefill or --decode is given or their layouts differ.
    """
    from twinserve_cli.launcher import run_locally
    from twinserve_cli.processes import WorkerSpec

    # Other users of this machine can reach the workers' loopback ports too.
    flags = {**flags, "cluster_token": flags["cluster_token"] or secrets.token_urlsafe()}
    tiers = {role: worker_settings(flags, role) for role in ROLES}
    workers = [WorkerSpec("worker", "embedded", tiers["decode"])]
    if any(flags[role] for role in ROLES) or tiers["prefill"] != tiers["decode"]:
        workers = [
            WorkerSpec(f"{role}-{index}", role, tiers[role])
            for role in ROLES
            for index in range(flags[role] or 1)
        ]
    if failure := uvloop.run(run_locally(gateway_settings(flags), workers)):
        raise StartupError(failure)


def main() -> None:
    try:
        app()
    except StartupError as error:
        sys.exit(f"error: {error}")
