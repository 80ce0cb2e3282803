import pytest
import torch

from twinserve_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="session")
def cpu_kernels():
    return CpuKernels(threads=2)


@pytest.fixture(scope="session", params=["cpu"])
def kernels(request):
    """Each back end in turn."""
    return request.getfixturevalue(f"{request.param}_kernels")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
