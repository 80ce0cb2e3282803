"""The command line's flags. Each can also be set as a TWINSERVE_* environment variable."""

from enum import StrEnum, auto
from typing import Annotated, Any

import typer


class LoadFormat(StrEnum):
    AUTO = auto()
    DUMMY = auto()


class Dtype(StrEnum):
    AUTO = auto()
    BFLOAT16 = auto()
    FLOAT16 = auto()
    FLOAT32 = auto()


class DeviceKind(StrEnum):
    AUTO = auto()
    CPU = auto()
    CUDA = auto()


def _option(panel: str, name: str, description: str, **limits: Any) -> Any:
    variable = "TWINSERVE_" + name.replace("-", "_").upper()
    return typer.Option(
        f"--{name}", envvar=variable, help=description, rich_help_panel=panel, **limits
    )


def _count(panel: str, name: str, description: str) -> Any:
    return _option(panel, name, description, min=1, show_default=False)


def _port(name: str, description: str) -> Any:
    return _option("Network", name, f"{description}; 0 picks a free one.", min=0, max=65535)


Model = Annotated[
    str, typer.Argument(envvar="TWINSERVE_MODEL", help="A Hugging Face hub name, or a folder.")
]

PrefillWorkers = Annotated[
    int | None, _count("Workers", "prefill", "Run this many prefill workers, each a process.")
]
DecodeWorkers = Annotated[
    int | None, _count("Workers", "decode", "Run this many decode workers, each a process.")
]

Host = Annotated[str, _option("Network", "host", "The address that the gateway listens on.")]
Port = Annotated[int, _port("port", "The REST port")]
GrpcPort = Annotated[int, _port("grpc-port", "The public gRPC port")]

ServedModelName = Annotated[
    str | None, _option("Model", "served-model-name", "The name that clients use, if not MODEL.")
]
Revision = Annotated[str | None, _option("Model", "revision", "A branch or commit on the hub.")]
LoadFormatFlag = Annotated[
    LoadFormat, _option("Model", "load-format", "dummy serves a config with random weights.")
]
DtypeFlag = Annotated[Dtype, _option("Model", "dtype", "Of the weights; auto keeps their own.")]
DeviceFlag = Annotated[
    DeviceKind, _option("Model", "device", "auto takes a GPU, NVIDIA or AMD, if any.")
]
ContextLength = Annotated[
    int | None, _count("Model", "context-length", "The most tokens in one request.")
]

ChunkedPrefillSize = Annotated[
    int | None, _count("Capacity", "chunked-prefill-size", "The most tokens in one prefill step.")
]
MaxRunningRequests = Annotated[
    int | None, _count("Capacity", "max-running-requests", "State slots in each worker.")
]
MaxTotalTokens = Annotated[
    int | None, _count("Capacity", "max-total-tokens", "Tokens in each worker's KV cache.")
]
MemFractionStatic = Annotated[
    float | None,
    _option(
        "Capacity",
        "mem-fraction-static",
        "The share of free memory for weights and caches.",
        min=0.01,
        max=1,
    ),
]
CudaGraphMaxBs = Annotated[
    int | None, _count("Capacity", "cuda-graph-max-bs", "The largest decode batch to capture.")
]
