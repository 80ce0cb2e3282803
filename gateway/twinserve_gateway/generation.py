"""An accepted request, as the stream of deltas that a front writes out."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.planner import ChoicePlan
from twinserve_gateway.prompts import Echo
from twinserve_gateway.reader import Delta
from twinserve_gateway.relay import Relay

# Stands for the logprob of a prompt's first token, which nothing predicts.
UNSCORED = math.inf
# Keeps each delta of an echo quick to write, and far below a gRPC client's 4 MiB limit.
_ECHO_SLICE_TOKENS = 256


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Choice:
    """One reply to one prompt, which is one request to the workers."""

    def __init__(self, index: int, plan: ChoicePlan, relay: Relay) -> None:
        self.prompt_tokens = plan.add.prompt_length
        self.relay = relay
        self.reader = plan.reader
        self._index = index
        self._echo = plan.echo

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """The last one has a finish reason. Close the iterator to cancel the request."""
        echo, reader, timeline = self._echo, self.reader, self.relay.timeline
        async with aclosing(self.relay.outputs()) as batches:
            async for outputs in batches:
                if echo is not None:
                    if not reader.wants_tokens:
                        timeline.finish("length")
                    for delta in self._echo_deltas(echo):
                        yield delta
                        await asyncio.sleep(0)
                    if not reader.wants_tokens:
                        return
                    echo = None
                # With no text to go by, clients count tokens by counting deltas.
                for group in [outputs] if reader.has_text else [[output] for output in outputs]:
                    delta = reader.read(self._index, group)
                    timeline.add_tokens(len(delta.tokens))
                    if delta.finish_reason:
                        timeline.finish(delta.finish_reason)
                        # The workers are released before the client is waited for.
                        await batches.aclose()
                    yield delta

    def _echo_deltas(self, echo: Echo) -> Iterator[Delta]:
        scores, count = self.relay.prompt_scores, len(echo.token_ids)
        bounds = [*echo.text_offsets, len(echo.text)]
        for start in range(0, count, _ECHO_SLICE_TOKENS):
            end = min(start + _ECHO_SLICE_TOKENS, count)
            yield Delta(
                self._index,
                echo.text[bounds[start] : bounds[end]],
                tokens=[
                    scores[position - 1]
                    if scores and position
                    else DecodeOutput(token_id=echo.token_ids[position], logprob=UNSCORED)
                    for position in range(start, end)
                ],
                text_offsets=bounds[start:end],
                is_prompt=True,
                finish_reason="length" if end == count and not self.reader.wants_tokens else None,
            )


class Generation:
    """Nothing reaches a worker until `deltas` or `whole` runs, and only one of them may."""

    def __init__(self, choices: list[Choice], n: int) -> None:
        """The choices come prompt by prompt, n for each."""
        self._choices = choices
        self._by_prompt = [choices[start : start + n] for start in range(0, len(choices), n)]

    def __len__(self) -> int:
        return len(self._choices)

    def usage(self) -> Usage:
        """A prompt counts once, and is cached only as far as none of its choices computed it."""
        return Usage(
            sum(choices[0].prompt_tokens for choices in self._by_prompt),
            sum(choice.reader.token_count for choice in self._choices),
            sum(min(c.relay.cached_tokens for c in choices) for choices in self._by_prompt),
        )

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Of all choices, as they come. Closing it, or an error in one choice, cancels them all."""
        return self._choices[0].deltas() if len(self._choices) == 1 else self._interleave()

    async def whole(self) -> list[Delta]:
        """One for each choice."""
        by_choice: list[list[Delta]] = [[] for _ in self._choices]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                by_choice[delta.index].append(delta)
        return [Delta.join(deltas) for deltas in by_choice]

    async def _interleave(self) -> AsyncGenerator[Delta, None]:
        # Bounded, so that a slow client holds back every choice as it would hold back one.
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self._choices))

        async def forward(choice: Choice) -> None:
            try:
                async with aclosing(choice.deltas()) as deltas:
                    async for delta in deltas:
                        await arrivals.put(delta)
            except Exception as error:
                await arrivals.put(error)

        tasks = [asyncio.create_task(forward(choice)) for choice in self._choices]
        try:
            unfinished = len(tasks)
            while unfinished:
                arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                unfinished -= arrival.finish_reason is not None
                yield arrival
        finally:
            for task in tasks:
                task.cancel()
