"""Real tokenizers, and small made-up ones of the kinds that do not download."""

import base64
import json
from functools import cache

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from twinserve_common.model_files import fetch_metadata

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

KIMI_WORDS = ["he", "ll", "hell", "hello", " w", "oW", "12", "123", "34", "1234"]
KIMI_ADDED = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_middle|>", "<think>"]


@cache
def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(fetch_metadata(str(model), None))


def write_bare_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_kimi(folder):
    han = "中".encode()
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [word.encode() for word in KIMI_WORDS] + [han[:2], han, han + b"a"]
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    )
    added = {
        len(tokens) + index: {"content": name, "special": name not in ("<|im_user|>", "<think>")}
        for index, name in enumerate(KIMI_ADDED)
    }
    config = {
        "added_tokens_decoder": added,
        "eos_token": "[EOS]",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n"
        "<|im_user|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    return write_bare_config(folder)


def write_sentencepiece(folder):
    """Llama 2's kind: a space is U+2581, a text starts with one, and bytes are the fallback."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc"]
    pieces += ["".join(pair) for pair in merges]
    pipeline = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    pipeline.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    pipeline.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    pipeline.add_special_tokens(["<unk>", "<s>", tokenizers.AddedToken("</s>", normalized=True)])
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    pipeline.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}\n{{ m.content }}\n{{ eos_token }}{% endfor %}"
    )
    return write_bare_config(folder)


def write_deepseek(folder):
    """Byte-level under the name of Llama's class, with a BOS that only the config asks for."""
    pieces = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pipeline = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.post_processor = tokenizers.processors.ByteLevel()
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens(["<s>"])
    pipeline.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": True},
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return write_bare_config(folder, model_type="deepseek_v3")


def save_as_windows_would(folder):
    for path in folder.iterdir():
        encoding = "utf-8-sig" if path.stem in ("tokenizer", "tiktoken") else "utf-16"
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    return folder
