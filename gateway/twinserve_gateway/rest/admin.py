"""Routes for operators: the record of expert load, on all workers at once."""

import asyncio

import grpc
from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from twinserve.v1.worker_pb2 import RecordExpertsRequest, RecordExpertsResponse
from twinserve_gateway.errors import UnavailableError
from twinserve_gateway.rest.responses import json_response
from twinserve_gateway.worker_link import Worker
from twinserve_gateway.workers import WorkerPool

# A worker answers between two steps, and a step of prefill on a CPU can be long.
_TIMEOUT_S = 60.0


def add_admin_routes(app: FastAPI, pool: WorkerPool) -> None:
    async def ask_all(request: RecordExpertsRequest) -> dict[Worker, RecordExpertsResponse]:
        if not (reports := await pool.describe()):
            raise UnavailableError(pool.shortage())
        # One tier may record alone. If none does, a worker's refusal says which flag is missing.
        recording = [w for w, report in reports.items() if report.HasField("expert_load_imbalance")]
        workers = recording or list(reports)
        replies = await asyncio.gather(*(_ask(worker, request) for worker in workers))
        return dict(zip(workers, replies, strict=True))

    @app.post("/start_expert_distribution_record")
    async def start() -> Response:
        replies = await ask_all(RecordExpertsRequest(action=RecordExpertsRequest.ACTION_START))
        return json_response({"recording": True, "workers": len(replies)})

    @app.post("/stop_expert_distribution_record")
    async def stop() -> Response:
        replies = await ask_all(RecordExpertsRequest(action=RecordExpertsRequest.ACTION_STOP))
        return json_response({"recording": False, "workers": len(replies)})

    @app.get("/dump_expert_distribution_record")
    @app.post("/dump_expert_distribution_record")
    async def dump() -> Response:
        entries = [
            {
                "worker": worker.address,
                "roles": sorted(worker.tiers),
                "recording": reply.recording,
                "layers": [
                    {
                        "name": layer.name,
                        "counts": list(layer.counts),
                        "placement": [list(group.experts) for group in layer.placement],
                    }
                    for layer in reply.layers
                ],
            }
            for worker, reply in (await ask_all(RecordExpertsRequest())).items()
        ]
        return json_response({"object": "list", "data": entries})


async def _ask(worker: Worker, request: RecordExpertsRequest) -> RecordExpertsResponse:
    try:
        return await worker.worker_stub.RecordExperts(
            request, timeout=_TIMEOUT_S, metadata=worker.metadata
        )
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            raise HTTPException(400, error.details()) from error
        raise UnavailableError(f"the worker at {worker.address}: {error.details()}") from error
