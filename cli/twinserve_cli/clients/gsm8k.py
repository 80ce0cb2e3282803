"""Few-shot GSM8K through /v1/completions, decoded greedily."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import TextIO

from twinserve_cli.clients.connection import Client
from twinserve_cli.clients.display import print_table, progress_bar
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.gsm8k_data import Problem, final_number

# A model that has answered goes on to invent the next problem.
STOP = "Question:"


@dataclass(frozen=True)
class Answer:
    text: str
    is_correct: bool
    is_invalid: bool
    is_cut_short: bool
    output_tokens: int


def write_prompt(examples: list[Problem], problem: Problem) -> str:
    shots = "".join(f"{STOP} {each.question}\nAnswer: {each.solution}\n\n" for each in examples)
    return f"{shots}{STOP} {problem.question}\nAnswer:"


async def evaluate(
    client: Client,
    examples: list[Problem],
    problems: list[Problem],
    *,
    max_tokens: int,
    concurrency: int,
    record: TextIO,
) -> None:
    """Prints the score, and writes each answer to `record` as it comes.

    A failed request ends the run, since a score with holes in it would mislead.
    """
    answers: list[Answer] = []
    slots = asyncio.Semaphore(concurrency)

    async def ask(index: int) -> None:
        problem = problems[index]
        body = {"prompt": write_prompt(examples, problem), "max_tokens": max_tokens}
        async with slots:
            reply = await client.post("/v1/completions", body | {"temperature": 0, "stop": [STOP]})
        (choice,) = reply["choices"]
        number = final_number(choice["text"])
        answer = Answer(
            choice["text"],
            is_correct=number == problem.number,
            is_invalid=number is None,
            is_cut_short=choice["finish_reason"] == "length",
            output_tokens=reply["usage"]["completion_tokens"],
        )
        answers.append(answer)
        line = {"index": index, "expected": str(problem.number), **vars(answer), **body}
        print(json.dumps(line), file=record, flush=True)
        correct = sum(each.is_correct for each in answers)
        progress.update(bar, advance=1, description=f"{correct} correct")

    started_at = time.perf_counter()
    with progress_bar() as progress:
        bar = progress.add_task("0 correct", total=len(problems))
        # Alone, so that the others find the examples in the server's prefix cache.
        await ask(0)
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(1, len(problems)):
                    group.create_task(ask(index))
        except* ClientError as errors:
            raise errors.exceptions[0] from None
    _print_score(answers, len(examples), time.perf_counter() - started_at)


def _print_score(answers: list[Answer], shots: int, seconds: float) -> None:
    count, correct = len(answers), sum(each.is_correct for each in answers)
    accuracy = correct / count
    print_table(
        [f"GSM8K, {shots}-shot", ""],
        [
            ["Correct", f"{correct} of {count}"],
            ["Accuracy", f"{accuracy:.1%}"],
            ["Standard error", f"{(accuracy * (1 - accuracy) / count) ** 0.5:.1%}"],
            ["Invalid (no number)", str(sum(each.is_invalid for each in answers))],
            ["Cut short by --max-tokens", str(sum(each.is_cut_short for each in answers))],
            ["Seconds", f"{seconds:,.1f}"],
            ["Questions per second", f"{count / seconds:,.2f}"],
            ["Output tokens per second", f"{sum(a.output_tokens for a in answers) / seconds:,.1f}"],
        ],
    )
