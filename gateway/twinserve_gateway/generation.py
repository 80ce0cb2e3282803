"""An accepted request, as the stream of deltas that a front writes out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.detokenizer import Detokenizer
from twinserve_gateway.relay import Relay
from twinserve_gateway.stop_strings import StopStrings


@dataclass(slots=True)
class Delta:
    """At least one token. The text trails them while a character or a stop is incomplete."""

    text: str = ""
    tokens: list[DecodeOutput] = field(default_factory=list)
    # Where each token starts in the whole reply, in characters.
    text_offsets: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None


class Generation:
    """Nothing reaches a worker until `deltas` or `whole` runs, and only one of them may."""

    def __init__(
        self,
        relay: Relay,
        prompt_tokens: int,
        detokenizer: Detokenizer,
        stop_strings: StopStrings,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0
        self._relay = relay
        self._outputs = relay.outputs()
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._text_length = 0

    @property
    def cached_tokens(self) -> int:
        return self._relay.cached_tokens

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """The last one has a finish reason. Close the iterator to cancel the request."""
        async with aclosing(self._outputs):
            async for outputs in self._outputs:
                # With no text to go by, clients count tokens by counting deltas.
                groups = [outputs] if self._detokenizer.has_text else [[o] for o in outputs]
                for group in groups:
                    delta = self._read(group)
                    if delta.finish_reason:
                        # The workers are released before the client is waited for.
                        await self._outputs.aclose()
                    yield delta

    async def whole(self) -> Delta:
        whole, texts = Delta(), []
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                texts.append(delta.text)
                whole.tokens += delta.tokens
                whole.text_offsets += delta.text_offsets
                whole.finish_reason = delta.finish_reason
        whole.text = "".join(texts)
        return whole

    def _read(self, outputs: list[DecodeOutput]) -> Delta:
        delta = Delta()
        for output in outputs:
            is_eos = output.ending == DecodeOutput.ENDING_STOP
            text = "" if is_eos else self._detokenizer.add(output.token_id)
            if output.ending:
                text += self._detokenizer.finish()
            delta.tokens.append(output)
            delta.text_offsets.append(self._text_length)
            delta.text += self._stop_strings.add(text)
            self._text_length += len(text)
            if self._stop_strings.matched or output.ending:
                delta.text += self._stop_strings.finish()
                delta.finish_reason = "stop" if self._stop_strings.matched or is_eos else "length"
                break
        self.completion_tokens += len(delta.tokens)
        return delta
