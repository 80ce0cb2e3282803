import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.server import serve

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_complete_and_serves(tiny, tmp_path):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"
    install = sys.executable, "-m", "pip", "install", "-q", *options, "--target", tmp_path, ROOT
    subprocess.run(install, check=True)
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"][
        "targets"
    ]
    packages = [ROOT / folder for folder in wheel["wheel"]["packages"]]
    assert set(packages) == {path.parent for path in ROOT.glob("*/twinserve*/__init__.py")}
    sources = {path.relative_to(each.parent) for each in packages for path in each.rglob("*.py")}
    assert sources == {path.relative_to(tmp_path) for path in tmp_path.glob("twinserve*/**/*.py")}
    with serve(tiny("kimi_linear")[1], env={"PYTHONPATH": str(tmp_path)}) as server:
        assert len(server.complete([3, 4, 5], 4).token_ids) == 4
