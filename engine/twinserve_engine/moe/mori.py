"""The dispatcher on AMD's mori library, which sends a row only to the ranks that it needs."""

import importlib
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from twinserve_common.errors import StartupError
from twinserve_engine.layers.block import Rows
from twinserve_engine.moe.block import MoeConfig
from twinserve_engine.moe.dispatch import ExpertFunction
from twinserve_engine.ranks.communicator import Communicator

_MOST_RANKS_PER_MACHINE = 8
_WAVEFRONT = 64
_SCALE_BYTES = 4
_UNIQUE_ID_BYTES = 128
# For mori's signals and barriers, and the alignment of its buffers.
_HEAP_SLACK = 256 << 20


def import_mori(device: str) -> Any:
    """`device` is the setting, as this is checked before anything slow."""
    if torch.version.hip is None or device == "cpu" or not torch.cuda.device_count():
        raise StartupError(
            "--moe-a2a-backend mori needs AMD GPUs and a ROCm build of torch (this is torch "
            f"{torch.__version__}, with --device {device}); use --moe-a2a-backend torch"
        )
    try:
        # The package itself loads lazily, and so imports even where its libraries do not.
        importlib.import_module("mori.ops")
        return importlib.import_module("mori")
    except (ImportError, OSError) as error:
        raise StartupError(
            f"--moe-a2a-backend mori needs `pip install '.[mori]'`: {error}"
        ) from error


class _Fp8Wire:
    def __init__(self, group: int, device: torch.device) -> None:
        # Triton exists only on Linux.
        from twinserve_kernels.triton import fp8_rows
        from twinserve_kernels.triton.device import describe_gpu
        from twinserve_kernels.triton.launcher import Launcher

        self._kernels, self._launch, self._group = fp8_rows, Launcher(describe_gpu(device)), group
        # mori only copies the bytes, but has a kernel just for the GPU's own kind of e4m3.
        is_fnuz = self._launch.gpu.arch == "gfx942"
        self._dtype = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn

    def narrow(self, x: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = self._kernels.narrow(self._launch, x, self._group)
        return codes.view(self._dtype), scales

    def widen(self, codes: Tensor, scales: Tensor, live_rows: Tensor, dtype: torch.dtype) -> Tensor:
        codes = codes.view(torch.uint8)
        return self._kernels.widen(self._launch, codes, scales, self._group, live_rows, dtype)


class MoriDispatcher:
    """One mori op for each of `capacities`, the most rows that one rank may send. All layers
    share them. Making it takes mori's heap, which lies outside torch's allocator.

    With an `fp8_group`, rows go to the experts in FP8, with a scale for so many channels.
    """

    def __init__(
        self,
        mori: Any,
        communicator: Communicator,
        layer: MoeConfig,
        hidden: int,
        dtype: torch.dtype,
        capacities: Iterable[int],
        ranks_per_machine: int,
        device: torch.device,
        fp8_group: int | None,
    ) -> None:
        topology, capacities = communicator.topology, sorted(set(capacities))
        machines = topology.size // ranks_per_machine
        _check(layer, dtype, topology.size, ranks_per_machine)
        self._wire = _Fp8Wire(fp8_group, device) if fp8_group else None
        scales = -(-hidden // fp8_group) if fp8_group else 0

        # An op has two buffers for the rows of all ranks, and between machines some staging too.
        rows = sum(capacities) * (2 * topology.size + 3 * machines + 2)
        heap = (
            rows * (hidden * dtype.itemsize + _SCALE_BYTES * scales + 32 * layer.top_k)
            + _HEAP_SLACK
        )
        os.environ.setdefault("MORI_SHMEM_HEAP_SIZE", f"{math.ceil(heap / 2**30)}G")
        _join_heap(mori, communicator)

        # Both of these kernels skip an id of -1, which mori's low-latency ones do not.
        kernels = mori.ops.EpDispatchCombineKernelType
        launch = {"kernel_type": kernels.IntraNode}
        if machines > 1:
            launch = {"kernel_type": kernels.InterNodeV1, "block_num": 64, "rdma_block_num": 32}
        self._ops = {
            capacity: mori.ops.EpDispatchCombineOp(
                mori.ops.EpDispatchCombineConfig(
                    data_type=dtype,
                    rank=topology.rank,
                    world_size=topology.size,
                    hidden_dim=hidden,
                    scale_dim=scales,
                    scale_type_size=_SCALE_BYTES if scales else 0,
                    max_token_type_size=dtype.itemsize,
                    max_num_inp_token_per_rank=capacity,
                    num_experts_per_rank=layer.held,
                    num_experts_per_token=layer.top_k,
                    gpu_per_node=ranks_per_machine,
                    **launch,
                )
            )
            for capacity in capacities
        }

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertFunction,
        addend: Tensor | None,
        rows: Rows,
    ) -> Tensor:
        # Every rank knows all the counts, so all pick the same op.
        op = self._ops[min(size for size in self._ops if size >= max(rows.rank_counts))]
        if rows.batch.spans is None:
            # A pad row's ids may be anything, and mori would take them for addresses.
            is_live = torch.arange(len(x), device=x.device) < rows.batch.live_rows
            ids = torch.where(is_live[:, None], ids, -1)
        # mori reads bare pointers.
        sent, scales = self._wire.narrow(x) if self._wire else (x.contiguous(), None)
        weights, ids = weights.contiguous(), ids.contiguous()
        all_x, all_weights, all_scales, all_ids, arrived = op.dispatch(sent, weights, scales, ids)
        # Rows from `arrived` on are stale, and kernels leave them out as they do pad rows. They
        # choose their tiles by the number of rows, so they get no more than can have arrived.
        most, batch = sum(rows.rank_counts), replace(rows.batch, live_rows=arrived)
        if self._wire:
            all_x = self._wire.widen(all_x[:most], all_scales, arrived, x.dtype)
        results = experts(all_x[:most], all_ids[:most], all_weights[:most], None, batch)
        # This only adds the ranks' results, which the experts have already weighted. The sum is in
        # a buffer that the next layer overwrites.
        total = op.combine(results, None, ids)[0][: len(x)]
        return total.clone() if addend is None else total + addend


def _check(layer: MoeConfig, dtype: torch.dtype, ranks: int, ranks_per_machine: int) -> None:
    flag = "--moe-a2a-backend mori"
    if dtype == torch.float16:
        raise StartupError(f"{flag} cannot send float16; use --dtype bfloat16")
    if layer.top_k >= _WAVEFRONT:
        raise StartupError(f"{flag} needs under {_WAVEFRONT} experts per token, not {layer.top_k}")
    if _MOST_RANKS_PER_MACHINE % ranks_per_machine or ranks % ranks_per_machine:
        raise StartupError(
            f"{flag} needs 1, 2, 4 or 8 ranks on every machine, not {ranks_per_machine} of {ranks}"
        )


def _join_heap(mori: Any, communicator: Communicator) -> None:
    """mori's own helper for torch would pickle the id."""
    everyone = communicator.topology.everyone
    own = bytes(_UNIQUE_ID_BYTES) if everyone.index else mori.shmem.shmem_get_unique_id()
    # A sum with the other ranks' zeros is a broadcast.
    unique_id = communicator.all_reduce(torch.tensor(list(own)), everyone.scope)
    status = mori.shmem.shmem_init_attr(
        mori.shmem.MORI_SHMEM_INIT_WITH_UNIQUEID,
        everyone.index,
        everyone.size,
        bytes(unique_id.tolist()),
    )
    if status:
        raise StartupError(f"mori could not set up its heap (status {status})")
