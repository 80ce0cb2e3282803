"""The command line's flags, in groups that commands share.

Each flag sets the field of its name in a settings class, which holds its default, and can also be
given as a TWINSERVE_* environment variable.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from twinserve_common.settings import (
    ClusterSecurity,
    GatewaySettings,
    Logs,
    Parallelism,
    WorkerEndpoint,
    WorkerSettings,
)

_Settings = TypeVar(
    "_Settings", ClusterSecurity, GatewaySettings, Logs, WorkerEndpoint, WorkerSettings, Parallelism
)
Flags = Mapping[str, Any]
ROLES = "prefill", "decode"


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    help: str
    minimum: float | None = None
    maximum: float | None = None
    # The first of these with a field of its name gives the default.
    owners: tuple[type, ...] = (GatewaySettings, WorkerSettings, Parallelism, Logs)
    panel: str = ""

    def parameter(self) -> inspect.Parameter:
        default = next((getattr(o, self.name) for o in self.owners if hasattr(o, self.name)), None)
        # In a narrow terminal, a wide column of values would cut the flags' names short.
        choices = get_args(self.kind) if get_origin(self.kind) is Literal else ()
        option = typer.Option(
            "--" + self.name.replace("_", "-"),
            envvar=f"TWINSERVE_{self.name.upper()}",
            help=f"{self.help} One of {', '.join(choices)}." if choices else self.help,
            metavar=None if self.kind is bool else "N" if self.kind in (int, float) else "TEXT",
            min=self.minimum,
            max=self.maximum,
            rich_help_panel=self.panel,
            show_envvar=False,
        )
        kind = self.kind if default is not None else self.kind | None
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, option],
        )


def _group(panel: str, *flags: Flag) -> tuple[Flag, ...]:
    return tuple(replace(flag, panel=panel) for flag in flags)


def _count(name: str, description: str) -> Flag:
    return Flag(name, int, description, minimum=1)


def _port(name: str, description: str) -> Flag:
    return Flag(name, int, f"{description}; 0 picks a free one.", minimum=0, maximum=65535)


_HOST = Flag("host", str, "The address to listen on.")
LOCAL_WORKERS = _group(
    "Workers",
    *(_count(role, f"Run this many {role} workers, each with its own weights.") for role in ROLES),
)
GATEWAY = _group(
    "Network",
    _HOST,
    _port("port", "The REST port"),
    _port("grpc_port", "The public gRPC port"),
    Flag("served_model_name", str, "The name that clients use, if not MODEL."),
    _count("max_queued_requests", "Requests that may await a first token. More get 429."),
    Flag("worker_wait_timeout", float, "Seconds that a request waits if there is no worker.", 0),
)
WORKER_ENDPOINT = _group(
    "Network",
    _HOST,
    replace(_port("port", "The worker's gRPC port"), owners=(WorkerEndpoint,)),
    Flag("advertise_address", str, "HOST or HOST:PORT at which the other tiers reach this worker."),
    Flag("served_model_name", str, "The gateways' name for the model, if their MODEL differs."),
)
REDIS = _group(
    "Network", Flag("redis", str, "redis://HOST:PORT, where the cluster meets. Required.")
)
DRAIN = _group(
    "Network", Flag("drain_timeout", float, "Seconds that open requests get after SIGTERM.", 0)
)
TELEMETRY = _group(
    "Metrics and logs",
    _port("metrics_port", "Serve /metrics with no key on this port"),
    Flag("log_format", Literal["text", "json"], "How lines on standard error are written."),
    Flag("log_level", Literal["info", "warning"], "info writes a line for each request."),
)
ACCESS = _group(
    "Security",
    Flag("api_key", list[str], "A key that clients must send. Repeat it for several."),
    Flag("admin_key", str, "The key for the admin routes."),
    Flag("tls_cert", str, "A PEM certificate chain, to serve clients over TLS."),
    Flag("tls_key", str, "Its private key."),
)
EXPOSURE = _group(
    "Security", Flag("allow_unauthenticated", bool, "Listen beyond loopback with no key or token.")
)
CLUSTER_SECURITY = _group(
    "Security",
    Flag("cluster_token", str, "The secret that the gateways and workers share."),
    Flag("cluster_tls_cert", str, "A PEM certificate for mutual TLS between tiers."),
    Flag("cluster_tls_key", str, "Its private key."),
    Flag("cluster_tls_ca", str, "The authority that signed every tier's certificate."),
)
SOURCE = _group("Model", Flag("revision", str, "A branch or commit on the hub."))
MODEL = _group(
    "Model",
    Flag("load_format", Literal["auto", "dummy"], "dummy serves a config with random weights."),
    Flag(
        "dtype", Literal["auto", "bfloat16", "float16", "float32"], "auto keeps the weights' own."
    ),
    Flag("quantization", Literal["none", "int8", "fp8"], "Rounds plain weights as they load."),
    Flag("kv_cache_dtype", Literal["auto", "fp8"], "fp8 holds more tokens, and changes answers."),
    Flag("device", Literal["auto", "cpu", "cuda"], "auto takes a GPU, NVIDIA or AMD, if any."),
    _count("context_length", "The most tokens in one request."),
)
CAPACITY = _group(
    "Capacity",
    _count("chunked_prefill_size", "The most tokens in one prefill step."),
    _count("max_running_requests", "State slots in each worker."),
    _count("max_total_tokens", "Tokens in each worker's KV cache."),
    Flag("mem_fraction_static", float, "The share of free memory to use.", 0.01, 1),
    _count("cuda_graph_max_bs", "The largest decode batch to capture."),
    _count("cpu_threads", "Kernel threads in each rank, on a CPU."),
    Flag("disable_prefix_cache", bool, "Compute every prompt in full."),
    Flag("stall_timeout", float, "Seconds in one step before a worker counts as stalled.", 1),
    Flag("kv_transport", Literal["grpc", "nixl"], "How a cache goes from prefill to decode."),
)
PARALLELISM = _group(
    "Parallelism",
    _count("tp_size", "Ranks in a worker."),
    _count("dp_size", "Attention replicas among the ranks."),
    _count("ep_size", "Groups of ranks that the routed experts are divided between."),
    _count("moe_dense_tp_size", "Ranks that a dense MLP is divided between."),
    Flag("moe_a2a_backend", Literal["none", "torch", "mori"], "How tokens reach their experts."),
    Flag(
        "boundary_reduction",
        Literal["auto", "ar", "rs", "rsv", "rs+rsv"],
        "How a sum over all replicas returns to each one's rows.",
    ),
    Flag("ep_num_redundant_experts", int, "Extra copies of experts in each layer.", minimum=0),
)
TIER_PARALLELISM = _group(
    "Parallelism of one tier",
    *(
        replace(flag, name=f"{role}_{flag.name}", help=f"For {role} workers alone.")
        for role in ROLES
        for flag in PARALLELISM
    ),
)
RANKS = _group(
    "Parallelism",
    Flag("rank_timeout", float, "Seconds without progress before a worker's ranks exit.", 2),
    Flag("enable_fused_all_reduce", bool, "Fuse all-reduce, add and norm on NVIDIA GPUs."),
    Flag(
        "expert_distribution_recorder_mode",
        Literal["none", "stat"],
        "stat lets the admin routes count the tokens that each expert gets.",
    ),
    Flag("enable_eplb", bool, "Move and replicate experts by their load while serving."),
    _count("eplb_rebalance_num_iterations", "Steps between two rebalances."),
)

_MODEL_ARGUMENT = inspect.Parameter(
    "model",
    inspect.Parameter.POSITIONAL_OR_KEYWORD,
    annotation=Annotated[
        str, typer.Argument(envvar="TWINSERVE_MODEL", help="A Hugging Face hub name, or a folder.")
    ],
)


def takes(*groups: tuple[Flag, ...]) -> Callable[[Callable[[Flags], None]], Callable[..., None]]:
    """Gives a command the MODEL argument and the groups' flags, as one mapping."""

    def decorate(command: Callable[[Flags], None]) -> Callable[..., None]:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(**flags: Any) -> None:
            command(flags)

        parameters = [flag.parameter() for group in groups for flag in group]
        run.__signature__ = inspect.Signature([_MODEL_ARGUMENT, *parameters])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (_MODEL_ARGUMENT, *parameters)}
        return run

    return decorate


def settings_from(kind: type[_Settings], flags: Flags) -> _Settings:
    return kind(**{field.name: flags[field.name] for field in fields(kind) if field.name in flags})


def gateway_settings(flags: Flags) -> GatewaySettings:
    cluster = settings_from(ClusterSecurity, flags)
    return replace(settings_from(GatewaySettings, flags), cluster=cluster)


def worker_settings(flags: Flags, role: str) -> WorkerSettings:
    """A flag with the role as its prefix wins over the plain one."""
    for_role = {
        name.removeprefix(f"{role}_"): value
        for name, value in flags.items()
        if name.startswith(f"{role}_") and value is not None
    }
    parallelism = settings_from(Parallelism, {**flags, **for_role})
    return replace(
        settings_from(WorkerSettings, flags),
        parallelism=parallelism,
        logs=settings_from(Logs, flags),
        cluster=settings_from(ClusterSecurity, flags),
    )
