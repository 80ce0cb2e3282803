"""Runs the GPU tests and benchmarks, and prints one table.

Each part has a process of its own, so that a fault in one loses no other's figures. The exit status
says whether every part ran and every test passed; a missed target is only shown.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

import torch

from benchmarks.gpu.harness import Bench, Figure

TESTS = {
    "kernel_tests": ["tests/kernels", "-k", "triton"],
    "real_size_tests": ["tests/triton", "-m", "gpu", "--ignore=tests/triton/test_engine.py"],
    "engine_tests": ["tests/triton/test_engine.py"],
}
BENCHMARKS = ["kda_prefill", "kda_decode", "attention", "experts", "decode", "prefill", "kimi"]
_PART_SECONDS = 240
_FIGURE_PREFIX = "figure: "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join([*TESTS, *BENCHMARKS])}")
    parser.add_argument("--toy", action="store_true", help="rehearse on a CPU, at toy sizes")
    parser.add_argument("--measure", choices=BENCHMARKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*TESTS, *BENCHMARKS}:
        parser.error(f"no part is named {unknown.pop()}; use {', '.join([*TESTS, *BENCHMARKS])}")
    if options.toy:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU; `make gpu-check TOY=1` rehearses without one")
    if options.measure:
        module = importlib.import_module(f"benchmarks.gpu.{options.measure}")
        for figure in module.measure(Bench(options.toy)):
            print(_FIGURE_PREFIX + json.dumps(asdict(figure)), flush=True)
        return

    rows, failed = [], False
    for part in options.parts or [*TESTS, *BENCHMARKS]:
        start = time.monotonic()
        output, succeeded = run_part(part, options.toy)
        failed |= not succeeded
        rows += rows_of(part, output, succeeded, options.toy)
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print(describe(Bench(options.toy)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    sys.exit(failed)


def run_part(part: str, toy: bool) -> tuple[str, bool]:
    command = ["benchmarks.gpu.check", "--measure", part, *["--toy"] * toy]
    if part in TESTS:
        command = ["pytest", "-q", "--tb=short", *TESTS[part]]
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = process.communicate(timeout=_PART_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"{process.communicate()[0]}\nstopped after {_PART_SECONDS} s"
    if process.returncode:
        print(output, file=sys.stderr)
    return output, not process.returncode


def rows_of(part: str, output: str, succeeded: bool, toy: bool) -> Iterator[tuple[str, ...]]:
    lines = output.splitlines()
    for line in lines:
        if line.startswith(_FIGURE_PREFIX):
            figure = Figure(**json.loads(line.removeprefix(_FIGURE_PREFIX)))
            value = "" if figure.value is None else f"{figure.value:.3g}{figure.unit}"
            bound = "at most" if figure.lower_is_better else "at least"
            target = "" if figure.target is None else f"{bound} {figure.target:g}{figure.unit}"
            yield figure.what, value, target, verdict(figure, toy), figure.detail
    if part in TESTS or not succeeded:
        summary = lines[-1] if lines and part in TESTS else ""
        yield part, "", "", "ok" if succeeded else "FAILED", summary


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
