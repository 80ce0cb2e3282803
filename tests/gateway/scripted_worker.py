"""A worker with no model. It speaks worker.proto over real gRPC and says what a test tells it."""

import asyncio
import os
import secrets

import grpc

from twinserve.v1 import worker_pb2 as pb
from twinserve.v1 import worker_pb2_grpc
from twinserve_common.rpc import RequireWorkerId, new_server

CONTEXT_LENGTH = 512
VOCAB_SIZE = 49200


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, roles=("prefill", "decode"), context_length=CONTEXT_LENGTH):
        self.roles = roles
        self.context_length = context_length
        self.fingerprint = "scripted"
        self.state = pb.DescribeResponse.STATE_SERVING
        # Reported on top of what it really holds, as if for other gateways.
        self.other_load = {}
        self.records_experts = False
        self.open_runs = set()
        self.decoding = {}
        self.streams_opened = 0
        self.reset()

    def reset(self):
        # The tokens of every reply, repeated as often as needed.
        self.script = [100]
        # Each of these counts generated tokens.
        self.stall_at = None
        self.fail_at = None
        self.failure = pb.DecodeOutput.ENDING_FAILED
        self.preempt_at = set()
        self.hold_outputs = False
        # A Run ends as soon as it is not held, with the status code run_error if that is set.
        self.hold_runs = False
        self.run_error = None
        # So many Runs leave out the prompt scores that they were asked for.
        self.lost_scores = 0
        self.runs = []
        self.adds = []
        self.commands = 0

    @property
    def is_idle(self):
        return not self.open_runs and not self.decoding

    async def start(self, port=0):
        self.id = secrets.token_hex(8)
        self._server, self.port = new_server("127.0.0.1", port, [RequireWorkerId(self.id)])
        self.address = f"127.0.0.1:{self.port}"
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        worker_pb2_grpc.add_PrefillServicer_to_server(self, self._server)
        worker_pb2_grpc.add_DecodeServicer_to_server(self, self._server)
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def Describe(self, request, context):
        running = {"prefill": len(self.open_runs), "decode": len(self.decoding)}
        return pb.DescribeResponse(
            pid=os.getpid(),
            context_length=self.context_length,
            vocab_size=VOCAB_SIZE,
            tiers=[
                pb.TierLoad(role=role, running=running[role], pages=999, slots=8, **self.other_load)
                for role in self.roles
            ],
            state=self.state,
            fingerprint=self.fingerprint,
            page_tokens=16,
            expert_load_imbalance=1.0 if self.records_experts else None,
        )

    async def RecordExperts(self, request, context):
        if not self.records_experts:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "scripted refusal")
        return pb.RecordExpertsResponse()

    async def Run(self, request, context):
        self.runs.append(request)
        self.open_runs.add(request.request_id)
        try:
            while self.hold_runs:
                await asyncio.sleep(0.005)
            if self.run_error:
                await context.abort(self.run_error, "scripted refusal")
            return pb.RunResponse(prompt_scores=self._scores(request))
        finally:
            self.open_runs.discard(request.request_id)

    def _scores(self, run):
        """Each token's logprob is minus its position."""
        if not run.HasField("scoring"):
            return []
        if self.lost_scores:
            self.lost_scores -= 1
            return []
        token_ids = [*run.token_ids[1:], run.scoring.next_token_id]
        return [pb.DecodeOutput(token_id=t, logprob=-1 - i) for i, t in enumerate(token_ids)]

    async def Fetch(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "the gateway never fetches")

    async def Generate(self, commands, context):
        self.streams_opened += 1
        writing = asyncio.Lock()

        async def send(outputs):
            async with writing:
                await context.write(pb.DecodeStep(outputs=outputs))

        async def decode(add):
            while self.hold_outputs:
                await asyncio.sleep(0.005)
            outputs = self._outputs(add)
            # Three at a time, so that the gateway always has some to merge.
            for start in range(0, len(outputs), 3):
                await asyncio.shield(send(outputs[start : start + 3]))
            if outputs and outputs[-1].ending:
                self.decoding.pop(add.request_id, None)

        try:
            async for command in commands:
                self.commands += 1
                for request_id in command.cancels:
                    if task := self.decoding.pop(request_id, None):
                        task.cancel()
                for add in command.adds:
                    self.adds.append(add)
                    self.decoding[add.request_id] = asyncio.create_task(decode(add))
        finally:
            while self.decoding:
                self.decoding.popitem()[1].cancel()

    def _outputs(self, add):
        outputs = []
        for count in range(len(add.token_ids) - add.prompt_length, add.max_tokens):
            if count == self.stall_at:
                break
            output = pb.DecodeOutput(request_id=add.request_id)
            if count in self.preempt_at:
                self.preempt_at.remove(count)
                output.ending = pb.DecodeOutput.ENDING_PREEMPTED
            elif count == self.fail_at:
                output.ending, output.error = self.failure, "scripted failure"
            else:
                self._fill_token(output, add, count)
            outputs.append(output)
            if output.ending:
                break
        return outputs

    def _fill_token(self, output, add, count):
        output.position = add.prompt_length + count
        output.token_id = self.script[count % len(self.script)]
        output.logprob = -0.5
        for rank in range(add.choice.top_logprobs):
            output.top_token_ids.append(output.token_id + rank)
            output.top_logprobs.append(-0.5 - rank if rank < 19 else float("-inf"))
        if output.token_id in add.stop_token_ids:
            output.ending = pb.DecodeOutput.ENDING_STOP
        elif count + 1 == add.max_tokens:
            output.ending = pb.DecodeOutput.ENDING_LENGTH
