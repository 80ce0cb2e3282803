"""Dispatchers, the recorder and rebalancing, on a model whose load falls on the first experts."""

import copy
import os
from dataclasses import replace
from functools import partial
from unittest import mock

import httpx
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ranks.mori_double import Mori
from tests.ranks.worlds import run_world, with_engine
from tests.support.local_engine import LocalEngine
from tests.support.server import serve
from tests.support.tiny_models import oracle_logprobs, random_prompt
from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism
from twinserve_engine.moe import setup
from twinserve_engine.moe.mori import MoriDispatcher
from twinserve_engine.moe.placement import group_loads

TOLERANCE = 2e-3
SIZES = {"chunked_prefill_size": 21, "max_running_requests": 4}
RECORDED = {"expert_distribution_recorder_mode": "stat"}
BALANCED = {"enable_eplb": True, "eplb_rebalance_num_iterations": 4}
# One request alone, so that other replicas are empty, and then three in a bucket of four.
ROUNDS = [[(random_prompt(23), 3)], [(random_prompt(n), 3 + n % 3) for n in (2, 40, 7)]]
REQUESTS = [request for requests in ROUNDS for request in requests]


def layout(a2a="none", dp=1, ep=None, redundant=0):
    flags = {"moe_a2a_backend": a2a, "dp_size": dp, "ep_size": ep}
    return flags | {"ep_num_redundant_experts": redundant}


# The ranks of the world, the layout, and how many machines mori is told there are.
CASES = {
    "none": (2, layout(ep=2), 1),
    "none, replicas": (2, layout(dp=2, ep=2, redundant=2), 1),
    "torch": (2, layout("torch", dp=2, redundant=2), 1),
    "mori, replicas": (2, layout("mori", dp=2, redundant=4), 1),
    "mori, sliced rows": (2, layout("mori"), 1),
    "none, divided experts": (4, layout(dp=2, ep=2, redundant=2), 1),
    "mori, two machines": (4, layout("mori", dp=2, redundant=4), 2),
}
each_case = pytest.mark.parametrize("case", CASES)
# These also run with no recorder.
PLAIN_CASES = ["none", "torch", "mori, replicas"]
each_dispatcher = pytest.mark.parametrize("case", PLAIN_CASES)


@pytest.fixture(scope="module")
def skewed(tiny, tmp_path_factory):
    model, folder = copy.deepcopy(tiny("bailing_hybrid")[0]), tmp_path_factory.mktemp("skewed")
    for name, tensor in model.state_dict().items():
        if name.endswith("correction_bias"):
            tensor[:4] += torch.tensor([0.5, 0.3, 0.2, 0.2])
    model.save_pretrained(folder)
    return model, folder


def router_counts(model, prompts, replies):
    """[expert layer, expert], from the routers of transformers."""
    chosen, counts = [], 0
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    for prompt, reply in zip(prompts, replies, strict=True):
        chosen.clear()
        oracle_logprobs(model, prompt, reply)
        chosen[-1] = chosen[-1][len(prompt) - 1 :]  # Prefill stops before the last layer's experts.
        counts += np.array([np.bincount(ids.flatten(), minlength=8) for ids in chosen])
    for hook in hooks:
        hook.remove()
    return counts.tolist()


def serve_requests(engine):
    replies = []
    for requests in ROUNDS:
        replies += [engine.submit(*request, temperature=0) for request in requests]
        engine.finish()
    return [[(token.token_id, token.logprob) for token in reply] for reply in replies]


def check_replies(model, replies, counts=None):
    prompts = [prompt for prompt, _ in REQUESTS]
    tokens = [[token for token, _ in reply] for reply in replies]
    for prompt, ids, reply in zip(prompts, tokens, replies, strict=True):
        expected = oracle_logprobs(model, prompt, ids).max(1).values
        assert np.abs(np.array(reply)[:, 1] - expected.numpy()).max() < TOLERANCE
    if counts is not None:
        assert counts == router_counts(model, prompts, tokens)


class Trace(TorchDispatchMode):
    """The names of torch's operations and of our kernels."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def trace_decode_step(engine):
    kernels, trace = engine.loaded.model.kernels, Trace()
    launch = kernels._launch

    def note(kernel, *arguments):
        trace.names.append(kernel.name)
        launch(kernel, *arguments)

    with trace, mock.patch.object(kernels, "_launch", note):
        engine.generate([5], 1)
    return trace.names


def serve_plainly(mori, engine):
    result = {"replies": serve_requests(engine)}
    before = [op.dispatches for op in mori.made]
    result["step"] = trace_decode_step(engine)
    result["mori"] = [
        [op.config.max_num_inp_token_per_rank, dispatches, op.dispatches, op.count_kernels]
        for op, dispatches in zip(mori.made, before, strict=True)
    ]
    return result


def serve_while_rebalancing(mori, engine):
    recorder = engine.loaded.recorder

    def state():
        layers = recorder.layers.values()
        tensors = [tensor for layer in layers for tensor in (*layer.expert_tensors, layer._copies)]
        return [layer.placement.tolist() for layer in layers], [t.data_ptr() for t in tensors]

    result = {"before": state(), "step": trace_decode_step(engine)}
    recorder.start()
    result["replies"] = serve_requests(engine)
    return result | {"counts": recorder.record().tolist(), "after": state()}


def run_case(folder, flags, machines, scenario, settings):
    def on_machines(*arguments, ranks_per_machine, **rest):
        return MoriDispatcher(*arguments, ranks_per_machine=ranks_per_machine // machines, **rest)

    mori = Mori()
    with (
        mock.patch.multiple(setup, import_mori=lambda _: mori, MoriDispatcher=on_machines),
        mock.patch.dict(os.environ),
    ):
        return with_engine(folder, flags, partial(scenario, mori), **SIZES | settings)


def run_cases(folder, size):
    return {
        case: {
            "plain": case in PLAIN_CASES and run_case(folder, flags, machines, serve_plainly, {}),
            "balanced": run_case(folder, flags, machines, serve_while_rebalancing, BALANCED),
        }
        for case, (ranks, flags, machines) in CASES.items()
        if ranks == size
    }


@pytest.fixture(scope="module")
def runs(skewed):
    return run_world(2, run_cases, skewed[1], 2) | run_world(4, run_cases, skewed[1], 4)


@each_dispatcher
def test_logprobs_are_right(skewed, runs, case):
    check_replies(skewed[0], runs[case]["plain"]["replies"])


@each_case
def test_logprobs_and_counts_are_right_while_experts_move(skewed, runs, case):
    run = runs[case]["balanced"]
    check_replies(skewed[0], run["replies"], run["counts"])


@each_case
def test_rebalancing_evens_out_the_load_in_place(runs, case):
    run = runs[case]["balanced"]
    (before, addresses), (after, later_addresses) = run["before"], run["after"]
    assert addresses == later_addresses

    def imbalance(placements):
        loads = np.array([*map(group_loads, np.array(placements), np.array(run["counts"]))])
        return loads.max(1).sum() / loads.mean(1).sum()

    assert imbalance(after) < imbalance(before)


@each_dispatcher
def test_a_decode_step_counts_only_with_a_recorder(runs, case):
    plain, balanced = runs[case]["plain"], runs[case]["balanced"]
    assert "twinserve_combine_choices" in plain["step"]
    assert not {"twinserve_count_experts", "zero_", "zeros", "fill_"} & set(plain["step"])
    assert not any(count_kernels for *_, count_kernels in plain["mori"])
    assert balanced["step"].count("twinserve_count_experts") == 3


def test_mori_decodes_on_a_small_op_and_prefills_on_one_that_fits_a_chunk(runs):
    (small, *small_uses, _), (large, *large_uses, _) = runs["mori, replicas"]["plain"]["mori"]
    assert (small, large) == (SIZES["max_running_requests"], SIZES["chunked_prefill_size"])
    assert small_uses[1] == small_uses[0] + 3
    assert large_uses[1] == large_uses[0] > 0


def test_one_rank_records_captured_steps_between_start_and_stop(skewed):
    model, folder = skewed
    engine = LocalEngine(folder, **SIZES | RECORDED)
    recorder = engine.loaded.recorder
    assert "twinserve_choose_experts" not in trace_decode_step(engine), "the step is not a replay"
    assert not recorder.record().any()
    for _ in range(2):
        recorder.start()
        replies = serve_requests(engine)
        recorder.stop()
        engine.generate([5, 6, 7], 2)
        check_replies(model, replies, recorder.record().tolist())


def test_the_admin_routes_follow_a_worker_that_rebalances(skewed):
    model, folder = skewed
    flags = "--tp-size 2 --ep-size 2 --enable-eplb"
    flags += " --eplb-rebalance-num-iterations 4 --expert-distribution-recorder-mode stat"
    prompt = random_prompt(30)
    with serve(folder, *flags.split()) as server:

        def call(verb):
            url = f"{server.url}/{verb}_expert_distribution_record"
            return httpx.post(url, timeout=60).raise_for_status().json()

        (before,) = call("dump")["data"]
        assert call("start")["recording"]
        reply = server.complete(prompt, 12)
        assert not call("stop")["recording"]
        server.complete(prompt, 2)
        (after,) = call("dump")["data"]
    assert [layer["name"] for layer in after["layers"]] == [f"model.layers.{n}.mlp" for n in "123"]
    counts = [layer["counts"] for layer in after["layers"]]
    assert counts == router_counts(model, [prompt], [reply.token_ids])
    placements = [[layer["placement"] for layer in dump["layers"]] for dump in (before, after)]
    assert placements[0] == [[[0, 1, 2, 3], [4, 5, 6, 7]]] * 3 != placements[1]


EP = Parallelism(tp_size=2, ep_size=2)


@pytest.mark.parametrize(
    "family, settings, message",
    [
        ("llama", RECORDED, "recorder-mode cannot apply: .* has no expert layers"),
        ("qwen3_moe", BALANCED, "--enable-eplb needs --ep-size above 1"),
        ("qwen3_moe", {"parallelism": Parallelism(ep_num_redundant_experts=2)}, "--ep-size above"),
        ("qwen3_moe", {"parallelism": replace(EP, ep_num_redundant_experts=1)}, "1 of them redund"),
        ("qwen3_moe", {"parallelism": replace(EP, ep_num_redundant_experts=10)}, "10 is past 8"),
        ("qwen3_moe", {"parallelism": replace(EP, moe_a2a_backend="mori")}, "ROCm"),
    ],
)
def test_impossible_flags_are_refused_before_the_weights_are_read(
    editable, family, settings, message
):
    _, folder = editable(family)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder, **settings)
