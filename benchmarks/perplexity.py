"""Perplexity on a text file, for each of several servers that hold the same model.

    python -m benchmarks.perplexity TEXT URL [URL ...]

The text is cut into passages, each scored by itself through `echo`. Every server after the first is
compared with the first.
"""

import argparse
import math
from pathlib import Path

import httpx


def score(url: str, passages: list[str]) -> list[float]:
    """The logprob of every token but each passage's first."""
    logprobs = []
    with httpx.Client(base_url=url, timeout=600) as client:
        model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        for passage in passages:
            body = {"model": model, "prompt": passage, "echo": True, "logprobs": 0, "max_tokens": 0}
            reply = client.post("/v1/completions", json=body).raise_for_status().json()
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--passages", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--characters", type=int, default=2000, help="in each passage")
    options = parser.parse_args()
    text = options.text.read_text()
    if len(text) < options.passages * options.characters:
        parser.error(f"{options.text} has only {len(text)} characters")
    starts = (index * len(text) // options.passages for index in range(options.passages))
    passages, first = [text[start : start + options.characters] for start in starts], None
    for url in options.urls:
        logprobs = score(url, passages)
        perplexity = math.exp(-sum(logprobs) / len(logprobs))
        first = first or perplexity
        print(f"{url}: {perplexity:.4f} ({perplexity / first - 1:+.2%}) on {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
