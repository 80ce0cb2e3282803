"""One request_id on one pair of workers. A failure of either releases both at once."""

import asyncio
import secrets
from contextlib import ExitStack

import grpc

from twinserve.v1.worker_pb2 import AddRequest, DecodeOutput, RunRequest, RunResponse
from twinserve_gateway.decode_stream import failure
from twinserve_gateway.routing import Route, counted
from twinserve_gateway.worker_link import Worker

TOKENLESS_ENDINGS = (
    DecodeOutput.ENDING_PREEMPTED,
    DecodeOutput.ENDING_FAILED,
    DecodeOutput.ENDING_INVALID,
)
# A client that falls this far behind gives up its place on the workers until it has caught up.
MAX_UNREAD_TOKENS = 1024
_DECODE_VERDICT_WAIT_S = 5.0
_PREFILL_REPORT_WAIT_S = 1.0
_PROMPT_SCORES_WAIT_S = 30.0


class Attempt:
    def __init__(self, request: AddRequest, run: RunRequest, route: Route) -> None:
        self._request_id = request.request_id = secrets.randbits(64)
        self._outputs: asyncio.Queue[DecodeOutput] = asyncio.Queue()
        self._prefill, self._decode = prefill, decode = route.prefill, route.decode
        self._report = RunResponse()
        scores = run.HasField("scoring")
        self._report_wait_s = _PROMPT_SCORES_WAIT_S if scores else _PREFILL_REPORT_WAIT_S
        self._run: asyncio.Task[None] | None = None
        # The workers that may be to blame, once it has failed.
        self.suspects: set[Worker] = set()
        # What it holds until its first output, and what until its end.
        self._handoff, self._held = ExitStack(), ExitStack()
        has_prefix = len(request.token_ids) > 1
        if has_prefix:
            request.prefill_address = prefill.address
            call = RunRequest(request_id=self._request_id)
            call.MergeFrom(run)
            call.token_ids.extend(request.token_ids[len(run.token_ids) : -1])
            self._run = asyncio.create_task(self._run_prefill(call))
            self._held.callback(self._run.cancel)
            self._handoff.enter_context(counted(prefill.prefill_tokens, route.prefill_tokens))
            prefill.on_loss.add(self._lose_prefill)
            self._handoff.callback(prefill.on_loss.remove, self._lose_prefill)
        # A token proves that the handoff ended well, whatever becomes of prefill afterwards.
        self._needs_prefill = has_prefix
        self._stream = decode.decode_stream()
        self._stream.add(request, self._receive)
        self._held.callback(self._stream.cancel, self._request_id)
        self._held.enter_context(counted(decode.decode_slots, 1))
        self._held.enter_context(counted(decode.decode_pages, route.decode_pages))

    async def next_outputs(self) -> list[DecodeOutput]:
        outputs = [await self._outputs.get()]
        while not self._outputs.empty():
            outputs.append(self._outputs.get_nowait())
        return outputs

    async def prefill_report(self) -> RunResponse:
        """Prefill sent it before decode could make a token, so it is there or nearly so."""
        if self._run is not None and not self._run.done():
            await asyncio.wait([self._run], timeout=self._report_wait_s)
        return self._report

    def close(self) -> None:
        self._end_handoff()
        self._held.close()

    def _end_handoff(self) -> None:
        self._needs_prefill = False
        self._handoff.close()

    def _receive(self, received: DecodeOutput) -> None:
        if received.ending == DecodeOutput.ENDING_FAILED:
            # Where decode itself reports a failed fetch, either end may be at fault.
            in_fetch = self._needs_prefill and self._stream.is_open
            return self._fail(
                received, {self._decode, self._prefill} if in_fetch else {self._decode}
            )
        if self._needs_prefill:
            self._end_handoff()
        # The original would keep its whole step, with every other request's output, in memory.
        output = DecodeOutput()
        output.CopyFrom(received)
        self._outputs.put_nowait(output)
        if output.ending in TOKENLESS_ENDINGS:
            self.close()
        elif not output.ending and self._outputs.qsize() >= MAX_UNREAD_TOKENS:
            self._receive(DecodeOutput(ending=DecodeOutput.ENDING_PREEMPTED))
        return None

    def _fail(self, output: DecodeOutput, suspects: set[Worker]) -> None:
        self.suspects = suspects
        for worker in suspects:
            worker.doubt()
        self._outputs.put_nowait(output)
        self.close()

    def _lose_prefill(self, reason: str) -> None:
        if self._needs_prefill:
            self._fail(failure(reason), {self._prefill})

    async def _run_prefill(self, call: RunRequest) -> None:
        prefill = self._prefill
        try:
            self._report = await prefill.prefill_stub.Run(call, metadata=prefill.metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                # The handoff was cut short, and decode is about to say why. Preemption does this,
                # and is no failure. Decode's ending cancels the wait.
                await asyncio.sleep(_DECODE_VERDICT_WAIT_S)
            self._lose_prefill(f"the prefill worker failed: {error.details()}")
