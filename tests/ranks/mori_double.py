"""Stands in for the `mori` package over gloo, and is as unforgiving as its contract allows.

Rows arrive shuffled, stale rows hold NaN under valid ids, results are views of buffers that later
calls overwrite, and whatever mori would misread through a bare pointer is an assertion.
"""

import enum
import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

MORI_SHMEM_INIT_WITH_UNIQUEID = 1
_UNIQUE_ID = bytes(range(100, 228))


class EpDispatchCombineKernelType(enum.Enum):
    IntraNode = 0
    InterNodeV1 = 2


@dataclass
class EpDispatchCombineConfig:
    data_type: torch.dtype
    rank: int
    world_size: int
    hidden_dim: int
    scale_dim: int
    scale_type_size: int
    max_token_type_size: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    warp_num_per_block: int = 8
    block_num: int = 80
    max_total_recv_tokens: int = 0
    use_external_inp_buf: bool = True
    kernel_type: EpDispatchCombineKernelType = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0
    num_qp_per_pe: int = 1
    quant_type: str = "none"


class Mori:
    """The package, in one process."""

    def __init__(self):
        self.heap_left = None
        self.made = []
        self.shmem = self
        self.MORI_SHMEM_INIT_WITH_UNIQUEID = MORI_SHMEM_INIT_WITH_UNIQUEID
        self.ops = SimpleNamespace(
            EpDispatchCombineKernelType=EpDispatchCombineKernelType,
            EpDispatchCombineConfig=EpDispatchCombineConfig,
            EpDispatchCombineOp=self._make_op,
        )

    def shmem_get_unique_id(self):
        assert dist.get_rank() == 0
        return _UNIQUE_ID

    def shmem_init_attr(self, flags, rank, nranks, unique_id):
        assert self.heap_left is None, "initialised twice"
        assert (flags, unique_id) == (MORI_SHMEM_INIT_WITH_UNIQUEID, _UNIQUE_ID)
        assert (rank, nranks) == (dist.get_rank(), dist.get_world_size())
        self.heap_left = int(os.environ["MORI_SHMEM_HEAP_SIZE"].removesuffix("G")) << 30
        return 0

    def _make_op(self, config):
        rows = (2 * config.world_size + 1) * config.max_num_inp_token_per_rank
        self.heap_left -= rows * config.hidden_dim * config.max_token_type_size
        assert self.heap_left >= 0
        self.made.append(EpDispatchCombineOp(config))
        return self.made[-1]


def _gather(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


def _check(tensor, shape, *dtypes):
    assert tensor.shape == shape and tensor.dtype in dtypes and tensor.is_contiguous()


class EpDispatchCombineOp:
    def __init__(self, config):
        ranks, per_node = config.world_size, config.gpu_per_node
        assert (config.rank, ranks) == (dist.get_rank(), dist.get_world_size())
        assert per_node.bit_count() == 1 and ranks % per_node == 0
        if config.kernel_type is EpDispatchCombineKernelType.IntraNode:
            assert ranks == per_node <= 8
        else:
            assert 0 < config.rdma_block_num < config.block_num
        assert config.num_experts_per_token < 64 and not config.max_total_recv_tokens
        dist.barrier()
        self.config = config
        self.dispatches = self.count_kernels = 0
        most, top_k = config.max_num_inp_token_per_rank, config.num_experts_per_token
        self._tokens = torch.empty(ranks * most, config.hidden_dim, dtype=config.data_type)
        self._weights = torch.empty(ranks * most, top_k)
        self._indices = torch.empty(ranks * most, top_k, dtype=torch.int32)
        self._codes = torch.empty_like(self._tokens, dtype=torch.uint8)
        self._scales = torch.empty(ranks * most, config.scale_dim)
        self._count = torch.zeros(1, dtype=torch.int32)
        self._out = torch.empty_like(self._tokens[:most])
        self._sent_indices = self._sources = None
        self._random = torch.Generator().manual_seed(config.rank)

    def dispatch(
        self,
        input,
        weights,
        scales,
        indices,
        block_num=-1,
        rdma_block_num=-1,
        warp_per_block=-1,
        call_local_expert_count=False,
        *,
        routing=None,
        return_routing=False,
    ):
        config, rows, held = self.config, len(input), self.config.num_experts_per_rank
        assert self._sent_indices is None, "dispatch and combine must alternate"
        assert rows <= config.max_num_inp_token_per_rank
        assert input.itemsize <= config.max_token_type_size
        dtypes = torch.bfloat16, torch.float32, torch.float8_e4m3fn
        _check(input, (rows, config.hidden_dim), *dtypes)
        # What is sent, where it lands, and what stale rows hold.
        parts = [(indices, self._indices, config.rank * held), (weights, self._weights, torch.nan)]
        if input.itemsize == 1:
            _check(scales, (rows, config.scale_dim), torch.float32)
            assert config.scale_type_size == scales.itemsize
            parts += (input.view(torch.uint8), self._codes, 0x7F), (scales, self._scales, torch.nan)
            tokens, scales = self._codes.view(input.dtype), self._scales
        else:
            assert scales is None
            parts.append((input, tokens := self._tokens, torch.nan))
        _check(weights, (rows, config.num_experts_per_token), torch.float32)
        _check(indices, weights.shape, torch.int32)
        self.dispatches += 1
        self.count_kernels += call_local_expert_count
        with _disable_current_modes():  # What follows is one kernel of mori's.
            assert (indices < held * config.world_size).all()
            padding = 0, 0, 0, config.max_num_inp_token_per_rank - rows
            everyones = [
                _gather(torch.nn.functional.pad(sent, padding, value=-int(sent is indices)))
                for sent, *_ in parts
            ]
            wanted = (everyones[0] // held == config.rank).any(1).nonzero().flatten()
            self._sources = wanted[torch.randperm(len(wanted), generator=self._random)]
            for (_, buffer, poison), part in zip(parts, everyones, strict=True):
                buffer.fill_(poison)[: len(wanted)] = part[self._sources]
            self._count += len(wanted)
        self._sent_indices = indices
        return tokens, self._weights, scales, self._indices, self._count

    def combine(
        self,
        input,
        weights,
        indices,
        block_num=-1,
        rdma_block_num=-1,
        warp_per_block=-1,
        use_external_inp_buf=-1,
        call_reset=False,
        *,
        routing=None,
    ):
        """Adds the rows that come back, and applies no weights."""
        assert indices is self._sent_indices, "combine takes the ids that were given to dispatch"
        assert len(input) >= len(self._sources) and weights is None
        _check(input, (len(input), self.config.hidden_dim), self._out.dtype)
        with _disable_current_modes():
            sums = torch.zeros_like(self._tokens)
            sums[self._sources] = input[: len(self._sources)]
            dist.all_reduce(sums)
            self._out.copy_(sums.split(len(self._out))[self.config.rank])
            self._out[len(indices) :] = torch.nan
            self._count.zero_()
        self._sent_indices = None
        return self._out, None
