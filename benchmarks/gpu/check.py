"""Runs the GPU tests and benchmarks, and prints one table.

Each part has processes of its own, so that a fault in one loses no other's figures. Compiling takes
far longer than running, so it and the tests are spread over the cores. The exit status says whether
every part ran and every test passed; a missed target is only shown.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

import torch

from benchmarks.gpu.harness import Bench, Figure

TESTS = {
    "kernel_tests": ["tests/kernels", "-k", "triton", "--ignore-glob=*/test_cpu_*"],
    "real_size_tests": ["tests/triton", "-m", "gpu", "--ignore=tests/triton/test_engine.py"],
    "engine_tests": ["tests/triton/test_engine.py"],
}
# fla's autotuning may take all the time that is left, so the parts that use it come last.
BENCHMARKS = ["decode", "prefill", "attention", "experts", "kimi", "kda_decode", "kda_prefill"]
PARTS = ["compile", *TESTS, *BENCHMARKS]
# An engine's warm-up would compile dozens of kernels, one after another.
_NEED_COMPILE = {"decode", "prefill", "kimi"}
_PART_SECONDS, _TOTAL_SECONDS = 240, 570
_MOST_PROCESSES = 16
_FIGURE_PREFIX = "figure: "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--toy", action="store_true", help="rehearse on a CPU, at toy sizes")
    parser.add_argument("--measure", choices=BENCHMARKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}; use {', '.join(PARTS)}")
    if options.toy:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU; `make gpu-check TOY=1` rehearses without one")
    if options.measure:
        module = importlib.import_module(f"benchmarks.gpu.{options.measure}")
        for figure in module.measure(Bench(options.toy)):
            print(_FIGURE_PREFIX + json.dumps(asdict(figure)), flush=True)
        return

    parts = options.parts or PARTS
    if _NEED_COMPILE.intersection(parts) and "compile" not in parts:
        parts = ["compile", *parts]
    rows, failed, deadline = [], False, time.monotonic() + _TOTAL_SECONDS
    heading = describe(Bench(options.toy))
    torch.cuda.empty_cache()
    for part in parts:
        start = time.monotonic()
        output, succeeded = run_part(part, options.toy, min(_PART_SECONDS, deadline - start))
        failed |= not succeeded
        rows += rows_of(part, output, succeeded, options.toy)
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print(heading)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    sys.exit(failed)


def run_part(part: str, toy: bool, seconds: float) -> tuple[str, bool]:
    """The output of all its processes, and whether they all succeeded."""
    if seconds <= 0:
        return "stopped: no time was left", False
    # Each process has a core. Other projects' pytest plugins only slow its start.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if part == "compile":
        environment.pop("TRITON_INTERPRET", None)
    commands = commands_of(part, toy)
    with ThreadPoolExecutor(len(commands)) as pool:
        results = list(pool.map(partial(run_module, environment, seconds), commands))
    return "\n".join(output for output, _ in results), all(ok for _, ok in results)


def commands_of(part: str, toy: bool) -> list[list[str]]:
    if part in BENCHMARKS:
        return [["benchmarks.gpu.check", "--measure", part, *["--toy"] * toy]]
    if part in TESTS:
        command = ["pytest", "-q", "--tb=short", "-p", "benchmarks.gpu.pytest_share", *TESTS[part]]
    else:
        command = ["tests.triton.compiling", "tests.triton.real_models:every_step", "--local"]
        command += ["--only", "_embed"] * toy
    count = min(os.cpu_count() or 1, _MOST_PROCESSES)
    return [[*command, "--share", str(index), str(count)] for index in range(count)]


def run_module(environment: dict[str, str], seconds: float, command: list[str]) -> tuple[str, bool]:
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"{process.communicate()[0]}\nstopped after {seconds:.0f} s"
    if process.returncode:
        print(output, file=sys.stderr)
    return output, not process.returncode


def rows_of(part: str, output: str, succeeded: bool, toy: bool) -> Iterator[tuple[str, ...]]:
    for line in output.splitlines():
        if line.startswith(_FIGURE_PREFIX):
            figure = Figure(**json.loads(line.removeprefix(_FIGURE_PREFIX)))
            value = "" if figure.value is None else f"{figure.value:.3g}{figure.unit}"
            bound = "at most" if figure.lower_is_better else "at least"
            target = "" if figure.target is None else f"{bound} {figure.target:g}{figure.unit}"
            yield figure.what, value, target, verdict(figure, toy), figure.detail
    if part not in BENCHMARKS or not succeeded:
        yield part, "", "", "ok" if succeeded else "FAILED", summarize(output)


def summarize(output: str) -> str:
    """Adds up pytest's closing lines and the compiler's reports, and says if time ran out."""
    counts: Counter[str] = Counter()
    for line in re.findall(r"^\d+ \w+.* in [\d.]+s", output, re.MULTILINE):
        for count, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", line):
            counts[outcome] += int(count)
    for spilled in re.findall(r"(\d+) B spilled", output):
        counts["without spills" if spilled == "0" else "with spills"] += 1
    stopped = re.findall(r"^stopped.*", output, re.MULTILINE)[:1]
    return ", ".join([f"{count} {outcome}" for outcome, count in counts.items()] + stopped)


def verdict(figure: Figure, toy: bool) -> str:
    if figure.value is None:
        return "not run"
    if toy or figure.target is None:
        return ""
    met = figure.value <= figure.target if figure.lower_is_better else figure.value >= figure.target
    return "met" if met else "MISSED"


def describe(bench: Bench) -> str:
    if bench.toy:
        return "A rehearsal on a CPU at toy sizes: the figures mean nothing."
    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: copies at "
        f"{bench.bandwidth / 1e12:.2f} TB/s, multiplies at {bench.matmul_rate / 1e12:.0f} TFLOP/s"
    )


if __name__ == "__main__":
    main()
