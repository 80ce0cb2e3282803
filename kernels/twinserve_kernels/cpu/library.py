"""Compiles kernels into one object file, keeps it on disk, and loads it into the process."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from filelock import FileLock
from llvmlite import binding as llvm

from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.target import CPU_FEATURES, CPU_NAME

logger = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size
_LONGEST_WAIT_S = 300
_UNUSED_SECONDS_BEFORE_REMOVAL = 30 * 24 * 3600


def load_kernels(kernels: Sequence[Kernel]) -> dict[Kernel, int]:
    """The address of each kernel, good for the life of the process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=CPU_NAME, features=CPU_FEATURES, opt=3, codemodel="jitdefault", jit=True
    )
    path = cache_path(kernels)
    if (code := _read(path)) is None:
        with ExitStack() as turn:
            # Processes that start together would otherwise all compile, on the same cores.
            with suppress(OSError):
                turn.enter_context(FileLock(path.with_name("cpu-kernels.lock"), _LONGEST_WAIT_S))
            if (code := _read(path)) is None:
                logger.info("Compiling the CPU kernels, once for this machine")
                code = machine.emit_object(link(kernels, machine))
                _write(path, code)
    _remove_unused(path)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {kernel: engine.get_function_address(kernel.name) for kernel in kernels}
    # The code is never freed: a daemon thread may still be running it as the interpreter exits.
    engine.detach()
    return addresses


def cache_path(kernels: Sequence[Kernel], sources: Path = Path(__file__).parents[1]) -> Path:
    """A name that changes with anything that the machine code depends on."""
    names = [kernel.name for kernel in kernels]
    versions = numba.__version__, llvmlite.__version__
    target = llvm.get_process_triple(), CPU_NAME, CPU_FEATURES
    digest = hashlib.sha256(repr((names, versions, target)).encode())
    for source in sorted([*sources.glob("*.py"), *sources.glob("cpu/*.py")]):
        digest.update(source.read_bytes())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "twinserve", f"cpu-kernels-{digest.hexdigest()[:32]}.bin")


def link(kernels: Sequence[Kernel], machine: Any) -> Any:
    """One LLVM module that exports the kernels and needs nothing but the C library."""
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for kernel in kernels:
        text, entry_name = kernel.llvm_ir()
        part = llvm.parse_assembly(text)
        part.triple, part.data_layout = module.triple, module.data_layout
        part.get_function(entry_name).name = kernel.name
        module.link_in(part)
    exported = {kernel.name for kernel in kernels}
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exported:
            symbol.linkage = "internal"
    # Seeing every function, LLVM can prove that none raises and drop Numba's error reporting.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    runtime = [f.name for f in module.functions if f.name.startswith(("Py", "numba_", "NRT_"))]
    assert not runtime, f"a kernel can raise or allocate: {runtime}"
    return module


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if checksum == hashlib.sha256(code).digest():
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    """Renames a finished file into place, so that readers need no lock."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    except OSError as error:
        logger.warning("Cannot cache the CPU kernels; set XDG_CACHE_HOME to a folder: %s", error)


def _remove_unused(used: Path) -> None:
    """Goes by the time of last use, since other versions and machines may share the folder."""
    with suppress(OSError):
        os.utime(used)
        for path in used.parent.glob("cpu-kernels-*.bin"):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS_BEFORE_REMOVAL:
                path.unlink()
