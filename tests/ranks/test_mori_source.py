"""The double that the mori dispatcher is tested on has the published package's signatures.

So a call that the double takes binds to the same parameters of the real one.
"""

import ast
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.ranks import mori_double


@pytest.fixture(scope="module")
def read_published(tmp_path_factory):
    """The wheel is only read, never installed: it needs ROCm to import."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirement = project["optional-dependencies"]["mori"][0].partition(";")[0]
    folder = tmp_path_factory.mktemp("mori")
    flags = "--no-deps --retries 0 --platform manylinux_2_39_x86_64 --python-version 3.12"
    command = [sys.executable, "-m", "pip", "download", *flags.split(), "-d", folder, requirement]
    pip = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if "(from versions: none)" in pip.stderr:
        pytest.skip("no package index offers amd-mori here")
    assert pip.returncode == 0, pip.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield lambda path: ast.parse(wheel.read(f"mori/{path}"))


def find(tree, path):
    for name in path.split("."):
        (tree,) = (node for node in tree.body if getattr(node, "name", None) == name)
    return tree


def parameters(node):
    """Names and defaults, of a function or a dataclass."""
    if isinstance(node, ast.ClassDef):
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        return [(field.target.id, field.value and ast.unparse(field.value)) for field in fields]
    for argument in *node.args.args, *node.args.kwonlyargs:
        argument.annotation = None
    return ast.unparse(node.args).removeprefix("self").lstrip(", ")


@pytest.mark.parametrize(
    "file, name",
    [
        ("ops/dispatch_combine.py", "EpDispatchCombineConfig"),
        ("ops/dispatch_combine.py", "EpDispatchCombineOp.__init__"),
        ("ops/dispatch_combine.py", "EpDispatchCombineOp.dispatch"),
        ("ops/dispatch_combine.py", "EpDispatchCombineOp.combine"),
        ("shmem/api.py", "shmem_get_unique_id"),
        ("shmem/api.py", "shmem_init_attr"),
    ],
)
def test_signatures_are_the_published_ones(read_published, file, name):
    double = ast.parse(Path(mori_double.__file__).read_text())
    ours = find(double, f"Mori.{name}" if name.startswith("shmem") else name)
    assert parameters(ours) == parameters(find(read_published(file), name))


def test_names_are_the_published_ones(read_published):
    def mentions(file):
        return set(map(ast.unparse, ast.walk(read_published(file))))

    assert set(vars(mori_double.Mori().ops)) <= mentions("ops/__init__.py")
    kernels = set(map(str, mori_double.EpDispatchCombineKernelType))
    assert kernels <= mentions("ops/dispatch_combine.py")
    assert "MORI_SHMEM_INIT_WITH_UNIQUEID" in mentions("shmem/api.py")
