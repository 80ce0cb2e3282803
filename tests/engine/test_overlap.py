"""The loop on a device that, like a GPU, finishes a step only after the host has moved on."""

import re
from dataclasses import replace

from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import random_prompt
from twinserve_decode.shaping import Shaper, Shaping
from twinserve_engine.devices.cpu import CpuDevice, CpuMarker
from twinserve_kernels.cpu.backend import CpuKernels


class LateMarker(CpuMarker):
    def reached(self):
        return False


class LateDevice(CpuDevice):
    def mark(self):
        return LateMarker()

    def download(self, tensor):
        return replace(super().download(tensor), marker=LateMarker())


def trace(engine):
    """D and P for a launch of decode and prefill, d and p for its finish."""
    events = []

    def watch(tier, letter):
        launch = tier.launch

        def watched(finish_launched):
            if (step := launch(finish_launched)) is None:
                return None
            events.append(letter)
            return replace(step, finish=lambda: (events.append(letter.lower()), step.finish()))

        tier.launch = watched

    watch(engine.decode, "D")
    watch(engine.prefill, "P")
    return events


def test_each_step_is_launched_before_the_previous_one_is_read(tiny):
    _, folder = tiny("kimi_linear")
    engine = LocalEngine(folder, LateDevice(CpuKernels()))
    events = trace(engine)
    assert engine.generate([5], 4) == LocalEngine(folder).generate([5], 4)
    assert "".join(events) == "DDdDdDdd"


def test_a_shaped_step_finishes_the_previous_one_before_it_samples(tiny):
    def shaper(prompt, generated):
        return Shaper(Shaping(presence_penalty=-100), prompt, generated, ())

    engine = LocalEngine(tiny("kimi_linear")[1], LateDevice(CpuKernels()))
    events = trace(engine)
    assert len({token.token_id for token in engine.generate([5], 4, shaper=shaper)}) == 1
    assert "".join(events) == "DdDdDdDd"


def test_a_stream_waits_for_at_most_one_chunk_between_its_tokens(tiny):
    _, folder = tiny("kimi_linear")
    engine = LocalEngine(folder, LateDevice(CpuKernels()), chunked_prefill_size=16)
    events, prompt = trace(engine), random_prompt(200)
    stream, newcomer = engine.submit([5], 40), engine.submit(prompt, 3)
    engine.finish()
    finished = "".join(filter(str.islower, events))
    assert re.fullmatch("(dp){13,}d+", finished)
    alone = LocalEngine(folder)
    assert (stream, newcomer) == (alone.generate([5], 40), alone.generate(prompt, 3))
