import pytest
import torch

pytest.importorskip("triton")

from twinserve_kernels.triton.device import describe_gpu
from twinserve_kernels.triton.launcher import Launcher


@pytest.fixture(scope="session")
def device():
    """The GPU, or else the CPU, where kernels run under the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def launch(device):
    return Launcher(describe_gpu(device))
