"""Every kernel compiles at the real dimensions for every target. Spills show as warnings."""

import ast
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import twinserve_kernels.triton
from tests.triton.compiling import GPUS, Report

each_target = pytest.mark.parametrize("arch", GPUS)


@pytest.fixture(scope="module")
def reports():
    """By target. Each compiles in a process of its own, which is not under the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # Only profilers read it.

    def compile_for(arch):
        workload = "tests.triton.real_models:typical_steps"
        command = [
            sys.executable,
            "-m",
            "tests.triton.compiling",
            workload,
            "--json",
            "--arch",
            arch,
        ]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
        return [Report(**json.loads(line)) for line in output.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(zip(GPUS, pool.map(compile_for, GPUS), strict=True))


@pytest.fixture(scope="module")
def names_used():
    """For each Triton function in the package, the names and attributes that it mentions."""
    used = {}
    for path in Path(twinserve_kernels.triton.__file__).parent.glob("*.py"):
        for function in ast.parse(path.read_text()).body:
            decorators = getattr(function, "decorator_list", [])
            if any(ast.unparse(decorator).startswith("triton.jit") for decorator in decorators):
                mentions = (
                    n for n in ast.walk(function) if isinstance(n, ast.Name | ast.Attribute)
                )
                used.setdefault(function.name, set()).update(map(ast.unparse, mentions))
    return used


@each_target
def test_no_kernel_is_left_out(reports, names_used, arch):
    kernels = names_used.keys() - set().union(*names_used.values())
    assert kernels <= {report.kernel for report in reports[arch]}


@each_target
def test_kernels_fit_in_shared_memory(reports, arch):
    assert not [
        report for report in reports[arch] if report.shared_memory > GPUS[arch].shared_memory
    ]


@each_target
def test_products_use_matrix_instructions(reports, names_used, arch):
    multiplying = {"tl.dot"}
    for _ in names_used:
        multiplying |= {name for name, used in names_used.items() if used & multiplying}
    products = [report for report in reports[arch] if report.kernel in multiplying]
    assert products
    assert not [report for report in products if not report.matrix_instruction]


def test_experts_in_prefill_use_hoppers_asynchronous_instruction(reports):
    tiles = [report for report in reports["sm_90"] if report.kernel.startswith("_tiles_")]
    large = [report for report in tiles if "ROWS=128" in report.constants]
    assert {report.matrix_instruction for report in large} == {"wgmma"}


@each_target
def test_spills_are_small(reports, arch):
    for report in reports[arch]:
        assert report.spilled_bytes <= 512, str(report)
        if report.spilled_bytes:
            warnings.warn(str(report), stacklevel=1)
