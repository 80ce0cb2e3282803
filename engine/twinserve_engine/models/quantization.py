"""Which matrices of a model are quantised and how, and each rank's share of one."""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch

from twinserve_common.errors import StartupError
from twinserve_kernels.quantized import INPUTS_MULTIPLE, Encoding, Quantized

# Ranks may divide a group, each keeping a copy of its scale, down to this many inputs.
_SMALLEST_GROUP = 16
# Not routers and embeddings, nor the matrices that attention takes in forms of its own.
_QUANTIZABLE = re.compile(r"(?!.*(kv_b_proj|\.indexer\.))(.*_proj(_with_mqa)?|lm_head)\.weight")


@dataclass(frozen=True)
class Modules:
    """Those that a config lists, by any run of a name's parts or by an expression for its start."""

    parts: frozenset[str] = frozenset()
    expressions: tuple[re.Pattern[str], ...] = ()

    def __contains__(self, module: str) -> bool:
        on_hub = module.replace(".self_attn.", ".attention.").replace(".mlp.", ".block_sparse_moe.")
        return self._has(module) or self._has(on_hub)

    def _has(self, module: str) -> bool:
        if any(expression.match(module) for expression in self.expressions):
            return True
        parts = module.split(".") if self.parts else []
        runs = combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[start:stop]) in self.parts for start, stop in runs)


@dataclass(frozen=True)
class Quantization:
    encoding: Encoding
    # How many inputs, and how many outputs, share a scale in a checkpoint.
    group: int
    block_outputs: int = 1
    # These are for sizing a model without its checkpoint, in which a matrix is quantised if it has
    # scales. None is every module.
    targets: Modules | None = None
    skipped: Modules = field(default_factory=Modules)

    def covers(self, name: str, shape: tuple[int, ...]) -> bool:
        """`shape` is that of the whole tensor."""
        if len(shape) != 2 or shape[1] % INPUTS_MULTIPLE or not _QUANTIZABLE.fullmatch(name):
            return False
        module = name.removesuffix(".weight")
        return (self.targets is None or module in self.targets) and module not in self.skipped

    def group_in_share(self, name: str, inputs: int, own_inputs: int) -> int:
        """No group may straddle two ranks, so those that would are divided evenly."""
        if own_inputs == inputs:
            return self.group
        if (group := math.gcd(self.group, own_inputs)) < _SMALLEST_GROUP:
            raise StartupError(
                f"{name} is quantised in groups of {self.group} inputs, so a rank's share must be "
                f"a multiple of {_SMALLEST_GROUP} of them, not {own_inputs}; use fewer ranks, or "
                "divide experts with --ep-size"
            )
        return group

    def bytes(self, name: str, whole: tuple[int, ...], own: tuple[int, ...]) -> int:
        outputs, inputs = own
        groups = -(-inputs // self.group_in_share(name, whole[1], inputs))
        scale_bytes = 4 if self.encoding.per_byte == 1 else 2
        return outputs * (inputs // self.encoding.per_byte + groups * scale_bytes)


def cut_inputs(weight: Quantized, start: int, stop: int, group: int) -> Quantized:
    """A copy in groups of `group`, which divides both the weight's own and `start`."""
    per_byte = weight.encoding.per_byte
    groups = torch.arange(start, stop, group, device=weight.scales.device) // weight.group
    codes = weight.codes[:, start // per_byte : stop // per_byte].clone()
    return replace(weight, codes=codes, scales=weight.scales[:, groups], group=group)
