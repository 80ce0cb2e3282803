"""--kv-cache-dtype fp8 rounds the cache and changes nothing else."""

import pytest
import torch

from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import oracle_logprobs, random_prompt
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart, StatePart

PROMPT = random_prompt(70)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "kimi_linear", "glm5_next"])
def test_it_matches_transformers_with_a_rounded_cache_however_it_is_served(tiny, family):
    model, folder = tiny(family)
    tokens = LocalEngine(folder, kv_cache_dtype="fp8").generate(PROMPT, 8)
    ids, logprobs = [t.token_id for t in tokens], torch.tensor([t.logprob for t in tokens])
    rounded, plain = (
        (oracle_logprobs(model, PROMPT, ids, kv)[range(8), ids] - logprobs).abs().max()
        for kv in ("fp8", "auto")
    )
    assert rounded < min(2e-3, plain / 10)
    engine = LocalEngine(folder, kv_cache_dtype="fp8", chunked_prefill_size=7)
    for cached in 0, 48:
        assert engine.generate(PROMPT[:60], 1, salt=b"", resume_offsets=[60])
        assert engine.last_prompt.cached_tokens == cached
    assert engine.generate(PROMPT, 8, salt=b"") == tokens
    assert engine.last_prompt.cached_tokens == 48


def test_only_kv_shrinks_and_unlike_workers_do_not_pair(tiny):
    wide, narrow = (
        LocalEngine(tiny("kimi_linear")[1], kv_cache_dtype=name).loaded for name in ("auto", "fp8")
    )
    assert wide.fingerprint != narrow.fingerprint
    pool, lease = narrow.pool, Lease("test", 1, [4, 2, 6])
    for part, ratio in (KvPart(5, 30), 4), (StatePart(0), 1):
        size = wide.pool.layout.part_bytes(part) // ratio
        data = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.manual_seed(0))
        pool.write(lease, part, data)
        assert pool.layout.part_bytes(part) == size and torch.equal(pool.read(lease, part), data)
