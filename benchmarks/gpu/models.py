"""The dimensions of real models, for serving with dummy weights."""

import json
from pathlib import Path
from typing import Any

_TOY = {
    "dtype": "float32",
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "layer_group_size": 2,
    "linear_attn_config": {"full_attn_layers": [2], "num_heads": 1, "head_dim": 16},
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_experts": 16,
}


def write_config(
    model: str, folder: Path, layers: int | None = None, toy: bool = False
) -> dict[str, Any]:
    config = json.loads((Path(__file__).parent / "configs" / f"{model}.json").read_text())
    if layers is not None:
        config["num_hidden_layers"] = layers
    if toy:
        config |= _TOY
    (folder / "config.json").write_text(json.dumps(config))
    return config
