"""The environment of the tests. Without a GPU, Triton kernels run under Triton's interpreter.

Triton reads the variable whenever a kernel is decorated, its own included, and transformers may
import it at any time. Only this file is sure to be loaded before that.
"""

import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter import search_language_less_often

    search_language_less_often()

# A second thread would only spin beside a tiny model, on a core that another test needs.
os.environ["TWINSERVE_CPU_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_configure(config):
    # Kernels compute with infinities, and with garbage in masked lanes. NumPy remarks on both.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
