"""Both tiers in this process, stepped by hand, for tests that need no network."""

import itertools

from twinserve_cli.tiers import embed_tiers, load_for_role
from twinserve_common.prefixes import prefix_digests
from twinserve_common.settings import WorkerSettings
from twinserve_decode.request import DecodeRequest, Ending, TokenChoice
from twinserve_engine.loop import EngineLoop
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_prefill.scheduler import Prompt


class LocalEngine:
    def __init__(self, folder, device=None, **settings):
        """On the CPU back end, unless given a `Device`."""
        defaults = {"max_running_requests": 16, "device": "cpu", "cpu_threads": 1}
        settings = WorkerSettings(str(folder), **defaults | settings)
        self.loaded = load_for_role("embedded", settings, device=device)
        self.decode, self.prefill = embed_tiers(self.loaded, settings)
        if not settings.rank:
            self.loaded.world.lead()
        self._loop = EngineLoop(self.loaded.after_step)
        self._ids = itertools.count()

    def submit(
        self, prompt, max_tokens, salt=None, resume_offsets=(), scoring=None, shaper=None, **choice
    ):
        """Returns the list that the request's tokens will be appended to.

        Only a request with a salt uses the prefix cache. `shaper(prompt, generated)` makes one.
        """
        tokens = []

        def attempt():
            known, request_id = prompt + [token.token_id for token in tokens], next(self._ids)
            if len(known) > 1:
                digests = () if salt is None else prefix_digests(known[:-2], salt, PAGE_SIZE)
                self.last_prompt = Prompt(
                    known[:-1], lambda error: None, digests, resume_offsets, scoring
                )
                self.prefill.scheduler.submit(request_id, self.last_prompt)
            self.decode.scheduler.add(
                DecodeRequest(
                    request_id=request_id,
                    token_ids=known,
                    prompt_length=len(prompt),
                    max_tokens=max_tokens,
                    stop_token_ids=frozenset(),
                    choice=TokenChoice(**choice),
                    prefill_address="",
                    deliver=deliver,
                    shaper=shaper and shaper(prompt, known[len(prompt) :]),
                )
            )

        def deliver(outputs):
            for output in outputs:
                assert output.ending is not Ending.FAILED, output.error
                if output.ending is Ending.PREEMPTED:
                    self._loop.post(attempt)
                else:
                    tokens.append(output.token)

        attempt()
        return tokens

    def cancel_all(self):
        for request_id in range(next(self._ids)):
            self.decode.scheduler.cancel(request_id)
        self.finish()

    def turn(self):
        return self._loop.turn([self.decode, self.prefill])

    def finish(self):
        while self.turn():
            pass

    def generate(self, prompt, max_tokens, **choice):
        tokens = self.submit(prompt, max_tokens, **choice)
        self.finish()
        assert len(tokens) == max_tokens
        return tokens
