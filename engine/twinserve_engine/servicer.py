"""The gRPC service that every worker has, and the checks that both tiers' services share."""

import os
from collections.abc import Sequence
from dataclasses import asdict

import grpc

from twinserve.v1 import worker_pb2, worker_pb2_grpc
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import Tier


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    def __init__(self, loaded: LoadedModel, tiers: Sequence[Tier]) -> None:
        self._loaded = loaded
        self._tiers = tiers

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.DescribeResponse:
        return worker_pb2.DescribeResponse(
            pid=os.getpid(),
            context_length=self._loaded.capacity.context_length,
            vocab_size=self._loaded.model.config.vocab_size,
            tiers=[worker_pb2.TierLoad(**asdict(tier.load())) for tier in self._tiers],
        )


def check_tokens(loaded: LoadedModel, token_ids: Sequence[int], final_length: int) -> None:
    """Raises ValueError for a sequence that kernels, which index unchecked, must never see."""
    if not token_ids:
        raise ValueError("token_ids is empty")
    if max(token_ids) >= loaded.model.config.vocab_size:
        raise ValueError(f"token id {max(token_ids)} is outside the vocabulary")
    if final_length > (limit := loaded.capacity.context_length):
        raise ValueError(f"{final_length} tokens are past this worker's context of {limit}")
