"""The disk cache of compiled kernels, and their portability."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llvmlite import binding as llvm

import twinserve_kernels
from twinserve_kernels.cpu import library
from twinserve_kernels.cpu.decoders import BF16, FP16
from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.pointers import Floats, Pointers
from twinserve_kernels.cpu.tile import Tile


@Kernel
def fill(task: int, out: Floats) -> None:
    out[task] = 1


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Grows by one at each compilation, starting from an empty cache."""
    calls, link = [], library.link
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "link", lambda *args: calls.append(args) or link(*args))
    return calls


def test_a_second_load_compiles_nothing_unless_the_file_is_damaged(compilations):
    assert library.load_kernels([fill])[fill] and library.load_kernels([fill])[fill]
    assert len(compilations) == 1
    path = library.cache_path([fill])
    path.write_bytes(path.read_bytes()[:-1])
    assert library.load_kernels([fill])[fill] and library.load_kernels([fill])[fill]
    assert len(compilations) == 2


def test_loads_that_start_together_compile_once(compilations):
    with ThreadPoolExecutor() as pool:
        assert all(loaded[fill] for loaded in pool.map(library.load_kernels, [[fill]] * 3))
    assert len(compilations) == 1


def test_only_files_that_have_long_gone_unused_are_removed(compilations):
    library.load_kernels([fill])
    used = library.cache_path([fill])
    stale, recent = (shutil.copy(used, used.with_name(f"cpu-kernels-{n}.bin")) for n in "ab")
    for path in used, stale:
        os.utime(path, (0, 0))
    library.load_kernels([fill])
    assert set(used.parent.glob("*.bin")) == {used, recent}


def test_kernels_load_without_a_writable_cache(compilations, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert library.load_kernels([fill])[fill]
    assert "XDG_CACHE_HOME" in caplog.text


def test_a_change_to_any_source_file_misses_the_cache(tmp_path):
    sources = shutil.copytree(Path(twinserve_kernels.__file__).parent, tmp_path / "sources")
    paths = [library.cache_path([fill], sources)]
    assert paths == [library.cache_path([fill])]
    for source in [*sources.glob("*.py"), *sources.glob("cpu/**/*.py")]:
        source.write_text(source.read_text() + "\n")
        paths.append(library.cache_path([fill], sources))
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize(
    "triple, cpu, instruction, register",
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "fmla", ".4s"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "vfmadd", "zmm"),
        ("x86_64-unknown-linux-gnu", "haswell", "vfmadd", "ymm"),
    ],
)
@pytest.mark.parametrize("storage", [BF16, FP16])
def test_the_tile_is_vector_code_on_other_processors(storage, triple, cpu, instruction, register):
    multiply = Tile(storage=storage).build()

    @Kernel
    def product(depth: int, rows: Pointers, panel: Floats, out: Floats) -> None:
        multiply(rows, 0, 6, depth, panel, out, panel, 0)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    lines = machine.emit_assembly(library.link([product], machine)).splitlines()
    products = [line for line in lines if instruction in line]
    assert products and all(register in line for line in products)
