"""The `twinserve` command. A service is imported only inside the command that runs it."""

import os
import secrets
import sys

import typer
import uvloop

from twinserve_cli import options
from twinserve_cli.clients import commands
from twinserve_cli.options import ROLES, Flags, gateway_settings, takes, worker_settings
from twinserve_common.errors import StartupError
from twinserve_common.settings import Logs, WorkerEndpoint
from twinserve_common.telemetry.logs import set_up_logs

app = typer.Typer(
    help="Serve language models with prefill and decode on separate tiers. "
    "Every flag of a server is also a variable: --tp-size is TWINSERVE_TP_SIZE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(commands.app)
_SHARED = (
    options.DRAIN,
    options.EXPOSURE,
    options.CLUSTER_SECURITY,
    options.SOURCE,
    options.TELEMETRY,
)
_GATEWAY = options.GATEWAY, options.ACCESS
_WORKER = options.MODEL, options.CAPACITY, options.PARALLELISM, options.RANKS


@app.callback()
def quieten_grpc() -> None:
    # gRPC otherwise logs every peer that stops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@app.command()
@takes(options.LOCAL_WORKERS, *_GATEWAY, *_SHARED, *_WORKER, options.TIER_PARALLELISM)
def serve(flags: Flags) -> None:
    """Run the gateway and both tiers on this machine.

    One worker hosts both tiers, unless --prefill or --decode is given or their layouts differ.
    """
    from twinserve_cli.launcher import Launcher
    from twinserve_cli.processes import WorkerSpec

    set_up_logs(options.settings_from(Logs, flags), "gateway")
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
    uvloop.run(Launcher(gateway_settings(flags), workers).run())


@app.command()
@takes(options.REDIS, *_GATEWAY, *_SHARED)
def gateway(flags: Flags) -> None:
    """Run one gateway of a cluster. It needs no torch, and none of the model's weights."""
    from twinserve_cli.cluster import run_gateway

    set_up_logs(options.settings_from(Logs, flags), "gateway")
    uvloop.run(run_gateway(gateway_settings(flags), _redis_url(flags)))


@app.command()
@takes(options.REDIS, options.WORKER_ENDPOINT, *_SHARED, *_WORKER)
def prefill(flags: Flags) -> None:
    """Run one prefill worker of a cluster, or under torchrun one rank of it."""
    _join_cluster("prefill", flags)


@app.command()
@takes(options.REDIS, options.WORKER_ENDPOINT, *_SHARED, *_WORKER)
def decode(flags: Flags) -> None:
    """Run one decode worker of a cluster, or under torchrun one rank of it."""
    _join_cluster("decode", flags)


def _join_cluster(role: str, flags: Flags) -> None:
    from twinserve_cli.cluster import join_as_worker

    set_up_logs(options.settings_from(Logs, flags), role)
    endpoint = options.settings_from(WorkerEndpoint, {**flags, "redis": _redis_url(flags)})
    join_as_worker(role, worker_settings(flags, role), endpoint)


def _redis_url(flags: Flags) -> str:
    if flags["redis"] is None:
        raise StartupError("a member of a cluster needs --redis; `twinserve serve` runs without")
    return flags["redis"]


@app.command()
@takes(options.SOURCE, *_WORKER, options.TIER_PARALLELISM)
def plan(flags: Flags) -> None:
    """Print each tier's steps, bytes sent per token and memory per rank. Reads no weights.

    It takes the worker flags of `serve`. --device cuda plans for GPUs on a machine with none.
    """
    from twinserve_cli.plan import describe_tiers

    print(describe_tiers({role: worker_settings(flags, role) for role in ROLES}))


def main() -> None:
    try:
        app()
    except StartupError as error:
        sys.exit(f"error: {error}")
