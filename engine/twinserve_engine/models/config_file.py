"""Typed access to config.json. A ValueError names the key that is missing, wrong or unsupported."""

import math
from collections.abc import Mapping
from typing import Any

from twinserve_engine.layers.rotary import RotaryConfig, Stretch
from twinserve_engine.models.config import ModelConfig, Stage

# The names that transformers uses, and those that checkpoints use for the same thing.
_SYNONYMS = {
    "dtype": ["torch_dtype"],
    "max_position_embeddings": ["model_max_length"],
    "n_group": ["num_expert_group"],
    "n_shared_experts": ["num_shared_experts"],
    "norm_topk_prob": ["moe_renormalize"],
    "num_experts_per_tok": ["num_experts_per_token"],
    "num_local_experts": ["num_experts", "n_routed_experts"],
    "num_mtp_layers": ["num_nextn_predict_layers"],
    "rope_type": ["type"],
}


class ConfigFile:
    """A null counts as absent. A key without a default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def has(self, key: str) -> bool:
        return self._find(key) is not None

    def size(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._typed(key, default, (int,), "a whole number")
        if value < minimum:
            raise ValueError(f"{key} must be at least {minimum}, not {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._typed(key, default, (int, float), "a number"))

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, (str,), "a string")

    def items(self, key: str, default: list[Any] | None = None) -> list[Any]:
        return self._typed(key, default, (list,), "a list")

    def section(self, key: str) -> "ConfigFile":
        return ConfigFile(self._typed(key, {}, (dict,), "an object"))

    @property
    def text_model(self) -> "ConfigFile":
        """A multimodal model's text_config, with what the top level says of the whole model."""
        shared = "dtype", "tie_word_embeddings"
        text = self._typed("text_config", None, (dict,), "an object")
        return ConfigFile(text | {key: self._find(key) for key in shared if self.has(key)})

    def sections(self) -> dict[str, "ConfigFile"]:
        return {key: self.section(key) for key in self._values}

    def require(self, **supported: object) -> None:
        """Refuses a config that gives any of these keys another value."""
        for key, value in supported.items():
            if self._find(key) not in (None, value):
                raise ValueError(f"{key}={self._find(key)!r} is not supported")

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers"))

    def per_layer(self, key: str, default: list[Any] | None = None) -> list[Any]:
        values = self.items(key, default)
        if len(values) < len(self.layers):
            raise ValueError(f"{key} has {len(values)} entries for {len(self.layers)} layers")
        return values[: len(self.layers)]

    def model(self, stages: tuple[Stage, ...], norm_eps: float) -> ModelConfig:
        """The model made of `stages`, with the settings that all families spell alike."""
        self.require(hidden_act="silu")
        return ModelConfig(
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            max_positions=self._max_positions,
            norm_eps=norm_eps,
            tied_embedding=self.flag("tie_word_embeddings", False),
            dtype=self.text("dtype", "bfloat16"),
            stages=stages,
        )

    def rotary(self, dim: int, default_theta: float = 1e4) -> RotaryConfig:
        if dim % 2:
            raise ValueError(f"rotary embeddings need an even head width, not {dim}")
        rope = self._rope
        # A rope_scaling that was added by hand leaves the base where transformers saved it.
        theta = default_theta
        for section in self, self.section("rope_parameters"), rope:
            theta = section.number("rope_theta", theta)
        kind = rope.text("rope_type", "default")
        if kind == "default":
            return RotaryConfig(dim, theta)
        if kind not in ("linear", "llama3", "yarn"):
            raise ValueError(f"rope_type={kind!r} is not supported")
        factor = rope.number("factor")
        if kind == "linear":
            return RotaryConfig(dim, theta, Stretch(kind, factor))
        length = rope.size("original_max_position_embeddings", self.size("max_position_embeddings"))
        if kind == "llama3":
            turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            return RotaryConfig(dim, theta, Stretch(kind, factor, length, *turns))
        rope.require(truncate=True)
        turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        amplitude = _yarn_gain(factor, 1)
        if rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
            amplitude = _yarn_gain(factor, rope.number("mscale")) / self.yarn_gain_on_all_channels
        amplitude = rope.number("attention_factor", amplitude)
        return RotaryConfig(dim, theta, Stretch(kind, factor, length, *turns), amplitude)

    @property
    def yarn_gain_on_all_channels(self) -> float:
        return _yarn_gain(self._rope.number("factor", 1), self._rope.number("mscale_all_dim", 0))

    @property
    def _max_positions(self) -> int:
        """YaRN is switched on by adding rope_scaling, with the stated length left as it was."""
        stated, rope = self.size("max_position_embeddings"), self._rope
        if rope.text("rope_type", "default") != "yarn":
            return stated
        original = rope.size("original_max_position_embeddings", 0, minimum=0)
        return max(stated, int(original * rope.number("factor")))

    @property
    def _rope(self) -> "ConfigFile":
        return self.section("rope_scaling" if self.has("rope_scaling") else "rope_parameters")

    def _find(self, key: str) -> Any:
        values = map(self._values.get, [key, *_SYNONYMS.get(key, [])])
        return next((value for value in values if value is not None), None)

    def _typed(self, key: str, default: Any, types: tuple[type, ...], expected: str) -> Any:
        value = self._find(key)
        if value is None:
            if default is None:
                raise ValueError(f"{key} is missing")
            return default
        if type(value) not in types:
            raise ValueError(f"{key} must be {expected}, not {value!r}")
        return value


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
