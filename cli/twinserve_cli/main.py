"""The `twinserve` command. A service is imported only inside the command that runs it."""

import typer
import uvloop

from twinserve_cli import options
from twinserve_common.errors import StartupError
from twinserve_common.settings import GatewaySettings, WorkerSettings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Serve language models with prefill and decode on separate tiers."""


@app.command()
def serve(
    model: options.Model,
    prefill: options.PrefillWorkers = None,
    decode: options.DecodeWorkers = None,
    host: options.Host = GatewaySettings.host,
    port: options.Port = GatewaySettings.port,
    grpc_port: options.GrpcPort = GatewaySettings.grpc_port,
    served_model_name: options.ServedModelName = None,
    revision: options.Revision = None,
    load_format: options.LoadFormatFlag = options.LoadFormat.AUTO,
    dtype: options.DtypeFlag = options.Dtype.AUTO,
    device: options.DeviceFlag = options.DeviceKind.AUTO,
    context_length: options.ContextLength = None,
    chunked_prefill_size: options.ChunkedPrefillSize = None,
    max_running_requests: options.MaxRunningRequests = None,
    max_total_tokens: options.MaxTotalTokens = None,
    mem_fraction_static: options.MemFractionStatic = None,
    cuda_graph_max_bs: options.CudaGraphMaxBs = None,
) -> None:
    """Run the gateway and both tiers on this machine.

    One worker hosts both tiers on one copy of the weights, unless --prefill or --decode is given.
    """
    from twinserve_cli import launcher

    roles = {"worker": "embedded"}
    if prefill or decode:
        counts = {"prefill": prefill or 1, "decode": decode or 1}
        roles = {f"{role}-{n}": role for role, count in counts.items() for n in range(count)}
    gateway_settings = GatewaySettings(
        model=model,
        revision=revision,
        served_model_name=served_model_name,
        host=host,
        port=port,
        grpc_port=grpc_port,
    )
    worker_settings = WorkerSettings(
        model=model,
        revision=revision,
        load_format=load_format,
        device=device,
        dtype=dtype,
        context_length=context_length,
        chunked_prefill_size=chunked_prefill_size,
        max_running_requests=max_running_requests,
        max_total_tokens=max_total_tokens,
        mem_fraction_static=mem_fraction_static,
        cuda_graph_max_bs=cuda_graph_max_bs,
    )
    try:
        failure = uvloop.run(launcher.serve(gateway_settings, worker_settings, roles))
    except StartupError as error:
        failure = str(error)
    if failure is not None:
        typer.echo(f"error: {failure}", err=True)
        raise typer.Exit(1)
