"""Without a GPU, Triton kernels run under Triton's interpreter.

Triton reads the variable whenever a kernel is decorated, its own included, and transformers may
import it at any time. Only this file is sure to be loaded before that.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
