"""Runs one request on the workers, in as many attempts as preemption makes it take."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import closing

import grpc

from twinserve.v1.worker_pb2 import AddRequest, DecodeOutput, RunRequest, RunResponse
from twinserve_gateway.decode_stream import failure
from twinserve_gateway.errors import UnavailableError
from twinserve_gateway.workers import Worker, WorkerPool

_TOKENLESS_ENDINGS = (DecodeOutput.ENDING_PREEMPTED, DecodeOutput.ENDING_FAILED)
_DECODE_VERDICT_WAIT_S = 5.0
_PREFILL_REPORT_WAIT_S = 1.0


class Relay:
    def __init__(self, pool: WorkerPool, request: AddRequest, run: RunRequest) -> None:
        """Each attempt fills in the id of both messages, and the tokens of `run`."""
        self._pool = pool
        self._request = request
        self._run = run
        # Of the attempt that made the first token. Known once that token has been yielded.
        self.cached_tokens = 0

    async def outputs(self) -> AsyncGenerator[list[DecodeOutput], None]:
        """Yields the tokens that have arrived since it last did."""
        request = self._request
        while True:
            with closing(_Attempt(request, self._run, *self._pool.pick())) as attempt:
                ending = DecodeOutput.ENDING_UNSPECIFIED
                while not ending:
                    outputs = await attempt.next_outputs()
                    last = outputs[-1]
                    ending = last.ending
                    if ending in _TOKENLESS_ENDINGS:
                        outputs.pop()
                    if outputs:
                        if len(request.token_ids) == request.prompt_length:
                            self.cached_tokens = (await attempt.prefill_report()).cached_tokens
                        request.token_ids.extend(output.token_id for output in outputs)
                        yield outputs
            if ending == DecodeOutput.ENDING_FAILED:
                raise UnavailableError(last.error)
            if ending != DecodeOutput.ENDING_PREEMPTED:
                return


class _Attempt:
    """One request_id on one pair of workers. A failure of either releases both at once."""

    def __init__(
        self, request: AddRequest, run: RunRequest, prefill: Worker, decode: Worker
    ) -> None:
        self._request_id = request.request_id = secrets.randbits(64)
        self._outputs: asyncio.Queue[DecodeOutput] = asyncio.Queue()
        self._has_output = False
        self._prefill = prefill
        self._report = RunResponse()
        self._run: asyncio.Task[None] | None = None
        if prefix := request.token_ids[:-1]:
            request.prefill_address = prefill.address
            prefill.open_runs += 1
            call = RunRequest(request_id=self._request_id, token_ids=prefix)
            call.MergeFrom(run)
            self._run = asyncio.create_task(self._run_prefill(call))
            self._run.add_done_callback(self._count_run_closed)
        self._stream = decode.decode_stream()
        self._stream.add(request, self._receive)

    async def next_outputs(self) -> list[DecodeOutput]:
        outputs = [await self._outputs.get()]
        while not self._outputs.empty():
            outputs.append(self._outputs.get_nowait())
        return outputs

    async def prefill_report(self) -> RunResponse:
        """Prefill sent it before decode could make a token, so it is there or nearly so."""
        if self._run is not None and not self._run.done():
            await asyncio.wait([self._run], timeout=_PREFILL_REPORT_WAIT_S)
        return self._report

    def close(self) -> None:
        self._stream.cancel(self._request_id)
        if self._run is not None:
            self._run.cancel()

    def _receive(self, output: DecodeOutput) -> None:
        self._has_output = True
        self._outputs.put_nowait(output)
        if output.ending in _TOKENLESS_ENDINGS:
            self.close()

    async def _run_prefill(self, call: RunRequest) -> None:
        prefill = self._prefill
        try:
            self._report = await prefill.prefill_stub.Run(call, metadata=prefill.metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                # The handoff was cut short, and decode is about to say why. Preemption does this,
                # and is no failure. Decode's ending cancels the wait.
                await asyncio.sleep(_DECODE_VERDICT_WAIT_S)
            # A token proves that the handoff ended well, whatever became of prefill afterwards.
            if not self._has_output:
                self._receive(failure(f"the prefill worker failed: {error.details()}"))

    def _count_run_closed(self, _: asyncio.Task[None]) -> None:
        self._prefill.open_runs -= 1
