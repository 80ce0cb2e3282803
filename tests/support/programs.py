import os
import shutil

import pytest


def require(name):
    """The program's path. .ci/run installs them all, so only elsewhere does a missing one skip."""
    if (found := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
