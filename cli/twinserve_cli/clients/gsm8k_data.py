"""GSM8K's problems, from a file or the Hugging Face hub, and the number in an answer."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from twinserve_cli.clients.errors import ClientError, needing_extra

_HUB_DATASET = "openai/gsm8k"
# A dash after a digit or a bracket is a subtraction, and not a sign.
_NUMBER = re.compile(r"(?:(?<![\d)])-\$?)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    number: Decimal


def final_number(text: str) -> Decimal | None:
    """The first number after GSM8K's `####` mark, or with none there, the last in the text."""
    numbers = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def choose_problems(
    data: Path | None, shots_data: Path | None, shots: int, limit: int | None
) -> tuple[list[Problem], list[Problem]]:
    """The worked examples and the questions. No example is also asked."""
    questions = read_problems(data or _download("test"))
    if not shots:
        examples = []
    elif data and not shots_data:
        examples = questions[-shots:]
    else:
        examples = read_problems(shots_data or _download("train"))[:shots]
    shown = {example.question for example in examples}
    questions = [problem for problem in questions if problem.question not in shown]
    if len(examples) < shots or not questions:
        raise ClientError(f"the data has too few problems for {shots} shots and a question")
    return examples, questions[:limit]


def read_problems(path: Path) -> list[Problem]:
    """From JSON Lines or Parquet with `question` and `answer`."""
    try:
        rows = _parquet_rows(path) if path.suffix == ".parquet" else _json_rows(path)
        return [_problem(row, f"{path}, {place}") for place, row in rows]
    except UnicodeDecodeError as error:
        raise ClientError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise ClientError(f"cannot read {path}: {error}") from error


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    # Not splitlines, which also splits at separators that a JSON string may hold unescaped.
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except ValueError as error:
                raise ClientError(f"{path}, line {number}: not one JSON object") from error


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with needing_extra("reading Parquet"):
        from pyarrow.parquet import ParquetFile
    for number, row in enumerate(ParquetFile(path).read().to_pylist(), 1):
        yield f"row {number}", row


def _problem(row: Any, place: str) -> Problem:
    match row:
        case {"question": str(question), "answer": str(solution)}:
            if (number := final_number(solution)) is None:
                raise ClientError(f"{place}: the answer has no number")
            return Problem(question.strip(), solution.strip(), number)
    raise ClientError(f'{place}: needs "question" and "answer", both as text')


def _download(split: str) -> Path:
    from huggingface_hub import hf_hub_download

    name = f"main/{split}-00000-of-00001.parquet"
    try:
        return Path(hf_hub_download(_HUB_DATASET, name, repo_type="dataset"))
    except Exception as error:  # The hub client raises its own errors, OS errors and HTTP ones.
        reason = str(error).strip().partition("\n")[0]
        raise ClientError(f"cannot fetch {_HUB_DATASET}; give --data FILE. {reason}") from error
