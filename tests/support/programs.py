import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools/bin"


def require(name):
    """The program's path. .ci/run installs them all, so only elsewhere does a missing one skip."""
    if (found := shutil.which(name, path=TOOLS) or shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
