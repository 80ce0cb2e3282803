"""A stand-in for CUDA graphs: operations and launches, with scalars and addresses frozen."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.launcher import H100, Launcher


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []
        self._calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a read on the host"
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.add(str(operation), lambda: _repeat(operation, args, kwargs or {}, result))
        return result

    def add(self, name, call):
        self.names.append(name)
        self._calls.append(call)

    def __call__(self):
        for call in self._calls:
            call()


def _repeat(operation, args, kwargs, recorded):
    for old, new in zip(
        tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True
    ):
        if "empty" in str(operation):  # In a graph, this memory holds another step's leftovers.
            old.fill_(torch.nan if old.is_floating_point() else 2**30)
        elif old.data_ptr() != new.data_ptr():
            old.copy_(new)


class RecordingLauncher(Launcher):
    recording = None

    def __call__(self, kernel, grid, *args, **constants):
        def launch():
            kernel[grid](*args, **constants)

        if self.recording is not None:
            self.recording.add(kernel.fn.__name__, launch)
        with _disable_current_modes():  # The interpreter has torch operations of its own.
            launch()


class RecordingKernels(TritonKernels):
    """On a CPU, under the interpreter."""

    def __init__(self):
        self._recorder = RecordingLauncher(H100)
        self.recordings = []
        super().__init__(torch.device("cpu"), torch.float32, self._recorder)

    def capture(self, step):
        with Recording() as self._recorder.recording:
            step()
        self.recordings.append(self._recorder.recording)
        self._recorder.recording = None
        return self.recordings[-1]
