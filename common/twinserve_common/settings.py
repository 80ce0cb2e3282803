"""What the command line hands to each kind of process. None means: choose for this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# Kubernetes and torchrun both follow SIGTERM with SIGKILL after 30 s.
_DRAIN_TIMEOUT = 25.0


@dataclass(frozen=True)
class ClusterSecurity:
    cluster_token: str | None = field(default=None, repr=False)
    cluster_tls_cert: str | None = None
    cluster_tls_key: str | None = None
    cluster_tls_ca: str | None = None


@dataclass(frozen=True)
class Logs:
    log_format: str = "text"
    log_level: str = "info"


@dataclass(frozen=True)
class GatewaySettings:
    model: str
    revision: str | None = None
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    metrics_port: int | None = None
    api_key: Sequence[str] | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    cluster: ClusterSecurity = ClusterSecurity()
    max_queued_requests: int = 1024
    worker_wait_timeout: float = 30.0
    drain_timeout: float = _DRAIN_TIMEOUT


@dataclass(frozen=True)
class WorkerEndpoint:
    """Where a worker listens, and how gateways find it. With no Redis, its launcher tells them."""

    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int | None = None
    advertise_address: str | None = None
    redis: str | None = field(default=None, repr=False)
    served_model_name: str | None = None
    allow_unauthenticated: bool = False


@dataclass(frozen=True)
class Parallelism:
    """How one worker's ranks divide the model."""

    tp_size: int = 1
    dp_size: int = 1
    ep_size: int | None = None
    moe_dense_tp_size: int | None = None
    moe_a2a_backend: str = "none"
    boundary_reduction: str = "auto"
    ep_num_redundant_experts: int = 0


@dataclass(frozen=True)
class WorkerSettings:
    model: str
    revision: str | None = None
    load_format: str = "auto"
    device: str = "auto"
    dtype: str = "auto"
    quantization: str = "none"
    kv_cache_dtype: str = "auto"
    context_length: int | None = None
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    max_total_tokens: int | None = None
    mem_fraction_static: float | None = None
    cuda_graph_max_bs: int | None = None
    cpu_threads: int | None = None
    disable_prefix_cache: bool = False
    kv_transport: str = "grpc"
    cluster: ClusterSecurity = ClusterSecurity()
    parallelism: Parallelism = Parallelism()
    logs: Logs = Logs()
    drain_timeout: float = _DRAIN_TIMEOUT
    stall_timeout: float = 60.0
    rank_timeout: float = 60.0
    enable_fused_all_reduce: bool = False
    expert_distribution_recorder_mode: str = "none"
    enable_eplb: bool = False
    eplb_rebalance_num_iterations: int = 1000
    # This process's place in its worker, and torch.distributed's URL for finding the others.
    rank: int = 0
    rendezvous: str = "env://"
    # Which of this machine's worker processes this is. They take its GPUs in turn.
    local_index: int = 0
    local_count: int = 1
    # The bytes that each rank may use, for a worker that takes the place of a dead one.
    memory_budget: int | None = None
