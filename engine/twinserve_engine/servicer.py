"""The gRPC service that every worker has."""

import os
from collections.abc import Sequence
from dataclasses import asdict

import grpc

from twinserve.v1 import worker_pb2, worker_pb2_grpc
from twinserve_engine.health import WorkerHealth
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop, Tier
from twinserve_engine.moe.recorder import ExpertRecorder
from twinserve_engine.telemetry import WorkerTelemetry


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    def __init__(
        self,
        loaded: LoadedModel,
        engine: EngineLoop,
        tiers: Sequence[Tier],
        health: WorkerHealth,
        telemetry: WorkerTelemetry,
    ) -> None:
        self._telemetry = telemetry
        self._health = health
        self._loaded = loaded
        self._engine = engine
        self._tiers = tiers

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.DescribeResponse:
        return self.description()

    def description(self) -> worker_pb2.DescribeResponse:
        capacity, allocator = self._loaded.capacity, self._loaded.pool.allocator
        pages, slots = capacity.pages * allocator.replicas, capacity.slots * allocator.replicas
        loads = (asdict(tier.load()) for tier in self._tiers)
        return worker_pb2.DescribeResponse(
            pid=os.getpid(),
            context_length=capacity.context_length,
            vocab_size=self._loaded.model.config.vocab_size,
            tiers=[worker_pb2.TierLoad(**load, pages=pages, slots=slots) for load in loads],
            state=self._health.state,
            fingerprint=self._loaded.fingerprint,
            page_tokens=allocator.page_size,
            free_pages=allocator.free_pages,
            free_slots=allocator.free_slots,
            prefill_totals=self._telemetry.prefill_totals(),
            expert_load_imbalance=self._telemetry.expert_load_imbalance,
        )

    async def RecordExperts(
        self, request: worker_pb2.RecordExpertsRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.RecordExpertsResponse:
        if (recorder := self._loaded.recorder) is None:
            return await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                "the server was started without --expert-distribution-recorder-mode stat",
            )
        return await self._engine.ask(lambda: _record_experts(recorder, request))


def _record_experts(
    recorder: ExpertRecorder, request: worker_pb2.RecordExpertsRequest
) -> worker_pb2.RecordExpertsResponse:
    if request.action == request.ACTION_START:
        recorder.start()
    elif request.action == request.ACTION_STOP:
        recorder.stop()
    reply = worker_pb2.RecordExpertsResponse(recording=recorder.is_recording)
    for (name, layer), counts in zip(recorder.layers.items(), recorder.record(), strict=True):
        groups = [worker_pb2.ExpertGroup(experts=group) for group in layer.placement.tolist()]
        reply.layers.add(name=name, counts=counts.tolist(), placement=groups)
    return reply
