"""Every layout gives the logprobs of one rank. One world of each size runs all of its layouts."""

import random
from unittest import mock

import numpy as np
import pytest

from tests.ranks.worlds import run_world, with_engine
from tests.support.local_engine import LocalEngine
from twinserve_common.errors import StartupError
from twinserve_decode.shaping import Shaper, Shaping
from twinserve_engine.boundaries import forward
from twinserve_engine.boundaries.steps import AllReduce, ReduceScatter
from twinserve_engine.ranks.topology import Scope
from twinserve_prefill.scheduler import Scoring

TOLERANCE = 2e-3
LING, KIMI, QWEN = "bailing_hybrid", "kimi_linear", "qwen3_moe"
SETTINGS = {"chunked_prefill_size": 21, "max_running_requests": 4}


def case(family, dp=1, ep=None, dense=None, a2a="none", reduction="auto"):
    layout = {"dp_size": dp, "ep_size": ep, "moe_dense_tp_size": dense}
    return family, layout | {"moe_a2a_backend": a2a, "boundary_reduction": reduction}


CASES = {
    2: [
        case(LING),
        case(KIMI, ep=2, dense=1),
        case(LING, a2a="torch"),
        case(LING, dp=2, ep=2, reduction="ar"),
        case(KIMI, dp=2, reduction="rs"),
        case(LING, dp=2, ep=2, reduction="rsv"),
        case(LING, dp=2, ep=2, dense=1, reduction="rs+rsv"),
        case(KIMI, dp=2, a2a="torch", reduction="rsv"),
        case(LING, dp=2, a2a="torch", dense=1),
        case("granitemoe", dp=2, ep=2),
        case("glm5_next", dense=1),  # The streams narrow to each rank's rows.
        case("llama"),  # Biases, which only one rank may add to a partial sum.
    ],
    4: [
        case(KIMI, ep=2),
        case(QWEN, ep=4),  # Fewer KV heads than ranks.
        case("granitemoe", dp=2, ep=2, reduction="ar"),  # A scaled residual and a tied head.
        case(LING, dp=2, ep=4, dense=2, reduction="rs"),
        case(KIMI, dp=2, dense=1, reduction="ar"),
        case(LING, dp=2, ep=2, reduction="rsv"),
        case(LING, dp=2, a2a="torch", reduction="rs+rsv"),
        case(KIMI, dp=2, a2a="torch", dense=2),
        case("glm5_next", dp=2, ep=2),  # Where others fold the residual into a partial sum.
        case(LING, dp=4, ep=4, reduction="rsv"),
    ],
}


def repeating(prompt, generated):
    return Shaper(Shaping(repetition_penalty=0.2), prompt, generated, ())


def serve_uneven_requests(engine):
    """One request alone, so that other replicas are empty, and then several of unequal lengths."""
    base, scoring = random.Random(0).choices(range(251), k=40), Scoring(5, top_logprobs=3)
    common = {"top_logprobs": 3, "salt": b"", "resume_offsets": [20]}
    replies = [engine.generate(base[:23], 3, temperature=1.0, **common), scoring.tokens]
    replies.append(engine.submit(base[30:32], 2, **common))
    replies.append(engine.submit(base, 4, **common))  # Resumes from the cache, on some layouts.
    replies.append(engine.submit(base[9:16], 3, scoring=scoring, shaper=repeating, **common))
    engine.finish()
    return [[token.logprob, *token.top_logprobs] for reply in replies for token in reply]


def serve_all(folders, cases):
    return [
        with_engine(folders[family], layout, serve_uneven_requests, **SETTINGS)
        for family, layout in cases
    ]


def error_against_one_rank(folder, logprobs):
    return np.abs(np.subtract(logprobs, serve_uneven_requests(LocalEngine(folder)))).max()


@pytest.mark.parametrize("size", CASES)
def test_layouts_match_one_rank(tiny, size):
    folders = {family: tiny(family)[1] for family, _ in CASES[size]}
    results = run_world(size, serve_all, folders, CASES[size])
    for (family, layout), logprobs in zip(CASES[size], results, strict=True):
        assert error_against_one_rank(folders[family], logprobs) < TOLERANCE, (family, layout)


def serve_with_the_dense_layer_summed_twice(folder):
    build_plan, layout = forward.build_plan, case(LING, dp=2, ep=2, reduction="rs+rsv")[1]

    def build_faulty_plan(stack, policy):
        plan, ragged = list(build_plan(stack, policy)), ReduceScatter(Scope.WORLD, padded=False)
        if ragged in plan:
            plan.insert(plan.index(ragged), AllReduce(Scope.WORLD))
        return tuple(plan)

    with mock.patch.object(forward, "build_plan", build_faulty_plan):
        with pytest.raises(StartupError, match="unsound"):
            with_engine(folder, layout, serve_uneven_requests, **SETTINGS)
        with mock.patch.object(forward, "check_plan"):
            return with_engine(folder, layout, serve_uneven_requests, **SETTINGS)


def test_a_doubled_sum_is_refused_and_would_otherwise_change_the_logprobs(tiny):
    _, folder = tiny(LING)
    logprobs = run_world(2, serve_with_the_dense_layer_summed_twice, folder)
    assert error_against_one_rank(folder, logprobs) > 20 * TOLERANCE
