import pytest
import torch

pytest.importorskip("triton")

from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.device import describe_gpu
from twinserve_kernels.triton.launcher import Launcher


@pytest.fixture(scope="session")
def device():
    """The GPU, or else the CPU, where kernels run under the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def launch(device):
    return Launcher(describe_gpu(device))


@pytest.fixture(scope="session")
def kernels_in(device):
    """kernels_in(dtype) is the back end. The interpreter cannot multiply in bf16."""
    return lambda dtype: TritonKernels(device, dtype)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
