from importlib.util import find_spec

import pytest
import torch

# A GPU machine need not have Numba.
collect_ignore_glob = [] if find_spec("numba") else ["test_cpu_*.py"]


@pytest.fixture(scope="session")
def cpu_kernels():
    pytest.importorskip("numba")
    from twinserve_kernels.cpu.backend import CpuKernels

    return CpuKernels(threads=2)


@pytest.fixture(scope="session")
def triton_kernels():
    """In fp32, whose tolerance is tight enough to catch a product that is rounded to tf32."""
    pytest.importorskip("triton")
    from twinserve_kernels.triton.backend import TritonKernels

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return TritonKernels(device, torch.float32)


@pytest.fixture(scope="session", params=["cpu", "triton"])
def kernels(request):
    """Each back end in turn."""
    return request.getfixturevalue(f"{request.param}_kernels")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
