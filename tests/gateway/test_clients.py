"""`twinserve chat`, `bench` and `eval`, against a real gateway with a scripted worker."""

import json
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from tests.gateway.vocabularies import SMOLLM, reference
from twinserve_cli.clients.bench import Measurement
from twinserve_cli.clients.commands import app
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.gsm8k_data import final_number, read_problems
from twinserve_cli.clients.load import Completion

PROBLEMS = [{"question": f"Twice {n}\u2028é?", "answer": f"So\n#### {2 * n}"} for n in range(5)]
LINES = [json.dumps(problem, ensure_ascii=False) for problem in PROBLEMS]


@pytest.fixture
def run(stack):
    def invoke(*arguments, stdin=None):
        flags = [*map(str, arguments), "--url", str(stack.http.base_url)]
        return CliRunner().invoke(app, flags, input=stdin, catch_exceptions=False)

    return invoke


def prompts(stack):
    return [reference(SMOLLM).decode(list(add.token_ids)) for add in stack.worker.adds]


def test_chat_remembers_turns_until_it_is_cleared(stack, say, run):
    say("Hi\x1b[2J you")
    result = run("chat", "--system", "Be brief", stdin="apple\n\npear\n/clear\nplum\n")
    assert (result.exit_code, result.stdout) == (0, "Hi[2J you\n" * 3)
    _, second, third = prompts(stack)
    assert all(text in second for text in ("Be brief", "apple", "[2J you", "pear"))
    assert "Be brief" in third and "plum" in third and "apple" not in third


def test_a_stream_that_fails_midway_is_an_error(stack, run):
    stack.worker.fail_at = 2
    result = run("chat", "Hello")
    assert result.exit_code == 1 and "the stream failed" in result.output


def test_bench_sends_the_load_and_reports_it(stack, run, tmp_path):
    output, plot = tmp_path / "run.json", tmp_path / "run.svg"
    sizes = "--requests", 5, "--input-tokens", 40, "--output-tokens", 6
    result = run("bench", *sizes, "--rate", 1000, "--output", output, "--plot", plot)
    assert result.exit_code == 0 and "5 completed and 0 failed" in result.stdout
    _, *sent = stack.worker.adds
    assert [(len(add.token_ids), add.max_tokens) for add in sent] == [(40, 6)] * 5
    assert len(set(prompts(stack))) == 6
    report = json.loads(output.read_text())
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(30)
    assert "Time to first token" in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--output-tokens", 600], "every request failed"),
        (["--rate", 1, "--concurrency", 1], "not both"),
        (["--plot", "run.txt"], "must end in .png"),
        (["--output", "missing/run.json"], "cannot write to missing/run.json"),
        (["--model", "other"], "HTTP 404"),
    ],
)
def test_bench_names_what_is_wrong(run, flags, cause):
    result = run("bench", "--requests", 2, *flags)
    assert result.exit_code == 1 and cause in result.output


def test_latencies_count_tokens_and_not_chunks():
    merged = Completion([1] * 8, 5, sent_at=10, chunk_times=[11, 12, 15], num_output_tokens=5)
    single = Completion([1] * 2, 1, sent_at=12, chunk_times=[14], num_output_tokens=1)
    measurement = Measurement([merged, single], ["refused"])
    assert measurement.latencies_ms() == {
        "ttft": [1000, 2000],
        "tpot": [1000],
        "itl": [1000, 3000],
        "e2e": [5000, 2000],
    }
    summary = measurement.summary()
    assert (summary["failed"], summary["input_tokens_per_second"]) == (1, 2)
    assert summary["latency_ms"]["itl"]["p50"] == 2000


def test_gsm8k_scores_answers_and_never_asks_its_examples(stack, say, run, tmp_path):
    data, output = tmp_path / "problems.jsonl", tmp_path / "answers.jsonl"
    data.write_text("\n".join(LINES), "utf-8")
    say(" It is 2.\n\nQuestion: and 4")
    result = run("eval", "gsm8k", "--data", data, "--shots", 2, "--output", output)
    assert "1 of 3" in result.stdout and "33.3%" in result.stdout
    answers = map(json.loads, output.read_text().splitlines())
    assert [answer["index"] for answer in answers if answer["is_correct"]] == [1]
    assert prompts(stack)[0].endswith("#### 8\n\nQuestion: Twice 0\u2028é?\nAnswer:")

    say("No idea")
    result = run("eval", "gsm8k", "--data", data, "--shots", 0, "--limit", 4)
    assert "Invalid (no number) 4" in " ".join(result.stdout.split())
    assert "too few problems" in run("eval", "gsm8k", "--data", data).output
    result = run("eval", "gsm8k", "--data", data, "--shots", 0, "--output", data)
    assert "would overwrite" in result.output


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4\n#### 1,234.50 in 2 days", "1234.5"),
        ("so 9-4", "4"),
        ("a loss of -$5.", "-5"),
        ("it costs $.50", "0.5"),
        ("1,2,3", "3"),
        ("18 ####", "18"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == Decimal(number)


def test_data_reads_the_same_however_it_was_saved(tmp_path):
    clean, windows, parquet = (tmp_path / name for name in ("a.jsonl", "b.jsonl", "c.parquet"))
    clean.write_text("\n".join(LINES), "utf-8")
    windows.write_text("\n \n".join(["", *LINES, ""]), "utf-8-sig", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PROBLEMS), parquet)
    assert [problem.number for problem in read_problems(clean)] == [0, 2, 4, 6, 8]
    assert read_problems(clean) == read_problems(windows) == read_problems(parquet)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON object"),
        ('{"question": "?"}', 'needs "question" and "answer"'),
        ('{"question": "?", "answer": "many"}', "the answer has no number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (path := tmp_path / "problems.jsonl").write_text(f"{LINES[0]}\n\n{line}", "utf-8")
    with pytest.raises(ClientError, match=f"line 3: {cause}"):
        read_problems(path)
