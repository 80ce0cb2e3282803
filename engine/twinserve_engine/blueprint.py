"""What follows from a worker's settings and its model's config, with no weights and no device."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from twinserve_common.model_files import fetch_metadata
from twinserve_common.settings import WorkerSettings
from twinserve_engine.boundaries.fused import require_fusable
from twinserve_engine.boundaries.plan import Policy, Stack
from twinserve_engine.cache.layout import choose_fp8
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.models.families import read_model_config
from twinserve_engine.models.quantizing import with_quantization
from twinserve_engine.moe.setup import ExpertSetup
from twinserve_engine.ranks.topology import Topology

DeclareBoundaries: TypeAlias = Callable[[ModelConfig, Topology], tuple[Stack, Policy]]
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Blueprint:
    def __init__(self, settings: WorkerSettings, tiers: Sequence[DeclareBoundaries]) -> None:
        """Refuses the settings that no machine could serve."""
        self.folder = fetch_metadata(settings.model, settings.revision)
        self.stored_config = read_model_config(self.folder)
        self.config = config = with_quantization(self.stored_config, settings.quantization)
        self.topology = topology = Topology(settings.parallelism, settings.rank)
        self.shard = config.shard(topology)
        self.boundaries = [declare(config, topology) for declare in tiers]
        if settings.enable_fused_all_reduce:
            for stack, policy in self.boundaries:
                require_fusable(stack, policy)
        self.has_fp8_cache = choose_fp8(config, settings.kv_cache_dtype)
        self.experts = ExpertSetup(settings, self.shard, topology)
        self.asked_dtype = _DTYPES.get(settings.dtype)
        # Of the weights, as far as can be told without a checkpoint.
        self.dtype = self.asked_dtype or _DTYPES.get(config.dtype, torch.bfloat16)
