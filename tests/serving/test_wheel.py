import subprocess
import sys
from pathlib import Path

from tests.support.server import serve

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_complete_and_serves(tiny, tmp_path):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"
    install = sys.executable, "-m", "pip", "install", "-q", *options, "--target", tmp_path, ROOT
    subprocess.run(install, check=True)
    sources = {
        Path(*path.relative_to(ROOT).parts[1:]) for path in ROOT.glob("*/twinserve*/**/*.py")
    }
    assert sources == {path.relative_to(tmp_path) for path in tmp_path.glob("twinserve*/**/*.py")}
    with serve(tiny("kimi_linear")[1], env={"PYTHONPATH": str(tmp_path)}) as server:
        assert len(server.complete([3, 4, 5], 4).token_ids) == 4
