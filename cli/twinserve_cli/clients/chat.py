"""A conversation in the terminal, with replies streamed as they come."""

import asyncio
import re
import sys
import time
from contextlib import suppress
from typing import Any

from rich.console import Console

from twinserve_cli.clients.connection import Client
from twinserve_cli.clients.errors import ClientError

# A terminal obeys these, and a model can be talked into writing them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    def __init__(self, client: Client, system: str | None, sampling: dict[str, Any]) -> None:
        self._client = client
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        # Everything but the answer goes here, so that stdout can be piped.
        self._notes = Console(stderr=True, markup=False, highlight=False, emoji=False)

    def converse(self, runner: asyncio.Runner) -> None:
        """Reads a message from each line until the input ends."""
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.

        self._note(f"{self._client.model}: /clear starts again, Ctrl-C stops a reply, Ctrl-D quits")
        while True:
            try:
                line = input("\n> " if sys.stdin.isatty() else "").strip()
            except (EOFError, KeyboardInterrupt):
                return
            if line == "/clear":
                self._turns.clear()
            elif line:
                try:
                    runner.run(self.ask(line))
                except KeyboardInterrupt:
                    self._note("stopped; this turn is forgotten")
                except ClientError as error:
                    if not sys.stdin.isatty():
                        raise
                    self._note(f"error: {error}")

    async def ask(self, text: str) -> None:
        """Prints the reply. The turn joins the conversation only if it ends well."""
        question = {"role": "user", "content": text}
        body = {"messages": [*self._opening, *self._turns, question]} | self._sampling
        answer, finish_reason, tokens, is_reasoning = "", None, 0, False
        sent_at, first_at = time.perf_counter(), 0.0
        try:
            async for event in self._client.events("/v1/chat/completions", body):
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
                for choice in event.get("choices") or ():
                    first_at = first_at or time.perf_counter()
                    finish_reason = choice.get("finish_reason") or finish_reason
                    delta = choice.get("delta") or {}
                    if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                        self._note(reasoning, end="")
                        is_reasoning = True
                    if content := delta.get("content"):
                        if is_reasoning:
                            self._note("\n")
                        is_reasoning = False
                        answer += content
                        print(_CONTROL_CHARACTERS.sub("", content), end="", flush=True)
        finally:
            print(flush=True)
        self._turns += [question, {"role": "assistant", "content": answer}]
        rate = max(tokens - 1, 0) / (time.perf_counter() - first_at)
        self._note(
            f"{tokens} tokens, the first in {first_at - sent_at:.2f} s, then {rate:.1f} a second"
            + "; cut short by the token limit" * (finish_reason == "length")
        )

    def _note(self, text: str, end: str = "\n") -> None:
        self._notes.print(_CONTROL_CHARACTERS.sub("", text), style="dim", end=end, soft_wrap=True)
