"""Workers of several ranks, through the launcher and the public API."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.test_accuracy import TOLERANCE, worst_error
from tests.support.server import serve
from tests.support.tiny_models import random_prompt

UNLIKE_TIERS = {
    "kimi_linear": "--prefill-tp-size 2 --decode-tp-size 2 --decode-dp-size 2 --decode-ep-size 2",
    "bailing_hybrid": "--tp-size 2 --prefill-dp-size 2",
    "deepseek_v3": "--decode-tp-size 2",
    "kimi_k25": "--prefill-tp-size 2",
    "glm5_next": "--prefill-tp-size 2",
    "qwen3_moe": "--prefill-tp-size 4 --decode-tp-size 2",
}


@pytest.mark.parametrize("family", UNLIKE_TIERS)
def test_the_cache_is_resharded_between_unlike_tiers(tiny, family):
    model, folder = tiny(family)
    prompts = [random_prompt(length) for length in (2, 17, 60)]
    with (
        serve(folder, *UNLIKE_TIERS[family].split(), "--chunked-prefill-size", 23) as server,
        ThreadPoolExecutor(3) as clients,
    ):
        replies = list(clients.map(lambda prompt: server.complete(prompt, 6), prompts))
        server.wait_until_idle()
    assert worst_error(model, prompts, replies) < TOLERANCE
