"""From a config.json to the model that it describes."""

from dataclasses import replace
from pathlib import Path

from twinserve_common.errors import StartupError
from twinserve_common.model_files import read_json
from twinserve_engine.models import gqa_families, hybrid_families
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.models.config_file import ConfigFile
from twinserve_engine.models.quantization_config import read_quantizations

FAMILIES = {
    "bailing_hybrid": hybrid_families.bailing_hybrid,
    "deepseek_v3": hybrid_families.deepseek_v3,
    "glm5_next": hybrid_families.glm5_next,
    "granitemoe": gqa_families.granitemoe,
    "kimi_k2": hybrid_families.deepseek_v3,
    "kimi_k25": hybrid_families.kimi_k25,
    "kimi_linear": hybrid_families.kimi_linear,
    "llama": gqa_families.llama,
    "qwen3": gqa_families.qwen3,
    "qwen3_moe": gqa_families.qwen3_moe,
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    file = ConfigFile(read_json(path))
    try:
        family = file.text("model_type")
        if family not in FAMILIES:
            raise ValueError(f"model_type {family!r} is not supported; use {', '.join(FAMILIES)}")
        quantizations = read_quantizations(file)
        return replace(FAMILIES[family](file), quantizations=quantizations)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"{path}: {error}") from error
