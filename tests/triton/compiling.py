"""Compiles kernels for a GPU that need not be present, exactly as Triton's JIT would there.

    python -m tests.triton.compiling MODULE:FUNCTION [--arch sm_90] [--only NAME] [--dump FOLDER]

calls FUNCTION(launch), which launches kernels on meta tensors, and prints what each one needs.
The binaries go to Triton's disk cache, where a later launch on that GPU finds them.
Compiling takes a process in which TRITON_INTERPRET is not set. `variant_of` works in any.
"""

import argparse
import functools
import json
import pkgutil
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from twinserve_kernels.triton.device import describe_gpu
from twinserve_kernels.triton.launcher import H100, MI300X, MI355X, Launcher

GPUS = {gpu.arch: gpu for gpu in (H100, MI300X, MI355X)}
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True)
class Report:
    kernel: str
    arch: str
    constants: str
    warps: int
    shared_memory: int
    registers: int
    spilled_bytes: int  # Per thread.
    matrix_instruction: str  # "wgmma", "mma", "mfma", or "" for none.

    def __str__(self):
        return (
            f"{self.arch:7}{self.kernel:28}{self.warps:2} warps {self.shared_memory:7,} B shared "
            f"{self.registers:4} registers {self.spilled_bytes:5} B spilled "
            f"{self.matrix_instruction:6}{self.constants}"
        )


class CompilingLauncher(Launcher):
    """Runs nothing. Keeps one launch of each variant, in order of first appearance."""

    def __init__(self, gpu):
        super().__init__(gpu)
        self.variants = {}

    def __call__(self, kernel, grid, *args, **constants):
        assert all(size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=False)), grid
        variant = variant_of(self.gpu, kernel, args, constants)
        self.variants.setdefault(variant, Launch(self.gpu, kernel, args, constants))


class Launch:
    def __init__(self, gpu, kernel, args, constants):
        self.name = kernel.fn.__name__
        self._gpu, self._kernel, self._args, self._constants = gpu, kernel, args, constants

    @functools.cached_property
    def binary(self):
        assert isinstance(self._kernel, JITFunction), "unset TRITON_INTERPRET to compile"
        backend = _backend(self._gpu)
        bound = _binder(self._gpu, self._kernel)(*self._args, **self._constants)
        options, *source = self._kernel._pack_args(backend, self._constants, *bound)
        return triton.compile(ASTSource(self._kernel, *source), backend.target, vars(options))

    def report(self):
        binary = self.binary
        usage = _amd_usage if self._gpu.is_amd else _nvidia_usage
        constants = " ".join(f"{name}={value}" for name, value in self._constants.items())
        warps, shared = binary.metadata.num_warps, binary.metadata.shared
        return Report(self.name, self._gpu.arch, constants, warps, shared, *usage(binary.asm))


def variant_of(gpu, kernel, args, constants):
    """Equal for two launches exactly when the JIT would run one binary for both."""
    _, specialization, options = _binder(gpu, kernel)(*args, **constants)
    return kernel.fn.__module__, kernel.fn.__name__, str(specialization), str(options)


@functools.cache
def _backend(gpu):
    if gpu.is_amd:
        return make_backend(GPUTarget("hip", gpu.arch, 64))
    return make_backend(GPUTarget("cuda", int(gpu.arch.removeprefix("sm_")), 32))


@functools.cache
def _binder(gpu, kernel):
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, _backend(gpu))


def _nvidia_usage(asm):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    matrix = re.search(r"\b(wgmma)\.mma_async|\b(mma)\.sync", asm["ptx"])
    return registers, stack, matrix[matrix.lastindex] if matrix else ""


def _amd_usage(asm):
    def field(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", asm["amdgcn"])[1])

    matrix = "mfma" if "v_mfma" in asm["amdgcn"] else ""
    return field("vgpr_count"), field("private_segment_fixed_size"), matrix


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", type=pkgutil.resolve_name, help="MODULE:FUNCTION")
    parser.add_argument("--arch", action="append", choices=GPUS, help="default: all")
    parser.add_argument("--local", action="store_true", help="for this machine's GPU, or an H100")
    parser.add_argument("--share", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument("--only", default="", help="a regular expression for kernel names")
    parser.add_argument("--dump", type=Path, help="a folder for each variant's IR and assembly")
    parser.add_argument("--json", action="store_true", help="print each report as a JSON object")
    options = parser.parse_args()
    gpus = [GPUS[arch] for arch in options.arch or GPUS]
    if options.local:
        gpus = [describe_gpu(torch.device("cuda" if torch.cuda.is_available() else "cpu"))]
    share, shares = options.share
    for gpu in gpus:
        launcher = CompilingLauncher(gpu)
        options.workload(launcher)
        # By name, so that the variants of a slow kernel go to different shares.
        launches = sorted(launcher.variants.values(), key=lambda launch: launch.name)
        for index, launch in enumerate(launches):
            if index % shares != share or not re.search(options.only, launch.name):
                continue
            report = launch.report()
            print(json.dumps(vars(report)) if options.json else report, flush=True)
            if options.dump:
                options.dump.mkdir(parents=True, exist_ok=True)
                for stage in {"ttgir", "ptx", "amdgcn"} & launch.binary.asm.keys():
                    path = options.dump / f"{gpu.arch}-{index}-{launch.name}.{stage}"
                    path.write_text(launch.binary.asm[stage])


if __name__ == "__main__":
    main()
