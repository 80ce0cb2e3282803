"""Check the answers from `twinserve eval gsm8k --output` against transformers in fp32.

Each served answer is only a draft of transformers' own greedy one. One forward pass checks all of
its tokens, and transformers generates from the first that it would not have chosen.
"""

import argparse
import copy
import json
import sys
from itertools import takewhile
from pathlib import Path

import torch
import transformers

from twinserve_cli.clients.gsm8k import STOP
from twinserve_cli.clients.gsm8k_data import final_number


def common_start(sequences: list[list[int]]) -> list[int]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


class Reference:
    def __init__(self, name: str, prompts: list[str]) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        eos = self._model.generation_config.eos_token_id
        self._eos_ids = {self._tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
        self._shared = common_start([self._tokenizer.encode(p)[:-1] for p in prompts])
        self._shared_cache = transformers.DynamicCache(config=self._model.config)
        if self._shared:
            self._choose(self._shared, self._shared_cache, 1)

    def answer(self, prompt: str, draft_text: str, max_tokens: int) -> str:
        question = self._tokenizer.encode(prompt)[len(self._shared) :]
        draft = self._tokenizer.encode(draft_text + STOP, add_special_tokens=False)
        cache = copy.deepcopy(self._shared_cache)
        choices = self._choose(question + draft, cache, len(draft) + 1)
        agreed = len(common_start([choices, draft]))
        if agreed < len(draft):
            cache.crop(agreed - len(draft))

        tokens: list[int] = []
        while len(tokens) < max_tokens and STOP not in self._text(tokens):
            is_known = len(tokens) <= agreed
            token = choices[len(tokens)] if is_known else self._choose(tokens[-1:], cache, 1)[0]
            if token in self._eos_ids:
                break
            tokens.append(token)
        return self._text(tokens).partition(STOP)[0]

    @torch.no_grad()
    def _choose(self, tokens: list[int], cache: transformers.Cache, count: int) -> list[int]:
        """Adds the tokens to the cache, and returns the greedy choice after the last `count`."""
        output = self._model(torch.tensor([tokens]), cache=cache, logits_to_keep=count)
        return output.logits[0].argmax(-1).tolist()

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub name or folder that was served")
    parser.add_argument("answers", type=Path, help="what --output wrote")
    parser.add_argument("--limit", type=int, default=40, help="check the first N questions")
    arguments = parser.parse_args()
    records = map(json.loads, arguments.answers.read_text().splitlines())
    served = sorted(records, key=lambda record: record["index"])[: arguments.limit]
    if not served:
        sys.exit(f"{arguments.answers} has no answers to check")

    reference = Reference(arguments.model, [record["prompt"] for record in served])
    same_texts = same_numbers = 0
    for record in served:
        ours = record["text"]
        theirs = reference.answer(record["prompt"], ours, record["max_tokens"])
        same_texts += ours == theirs
        same_numbers += final_number(ours) == final_number(theirs)
        verdict = "same" if ours == theirs else f"\n  ours   {ours!r}\n  theirs {theirs!r}"
        print(f"question {record['index']}: {verdict}", flush=True)
    print(f"Of {len(served)}: {same_numbers} have the same number, and {same_texts} the same text")


if __name__ == "__main__":
    main()
