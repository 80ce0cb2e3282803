"""What is particular to the chunked form. tests/kernels/ checks the operation itself."""

import pytest
import torch

from tests.kernels import mixers, reference
from twinserve_kernels.triton.backend import TritonKernels

# The interpreter's numpy reports the overflow by which a sigmoid reaches 0.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp2")

each_gate = pytest.mark.parametrize("lower_bound", [None, -5.0], ids=["softplus", "bounded"])
# Of the root mean square of a result. The worst element may be off by 20 times as much.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_accurate(actual, expected, dtype):
    error, size = reference.exact(actual) - expected, expected.square().mean().sqrt()
    assert error.square().mean().sqrt() <= TOLERANCES[dtype] * size
    assert (error.abs() <= 20 * TOLERANCES[dtype] * (size + expected.abs())).all()


def check(mixer, sequences, chunk, decoded=0):
    dtype = mixer.kernels.dtype
    sequences = [x.to(dtype) for x in sequences]
    outputs = mixers.run(mixer, sequences, chunk, decoded)
    for slot, (x, out) in enumerate(zip(sequences, outputs, strict=True), start=1):
        expected, conv_state, recurrent_state = mixer.expected_with_states(x)
        assert_accurate(out, expected, dtype)
        assert_accurate(mixer.recurrent_state[slot], recurrent_state, dtype)
        assert torch.equal(reference.exact(mixer.conv_state[slot]), conv_state)
    # Pad rows are skipped, so not even their scratch slot is written.
    assert mixer.recurrent_state[0].isnan().all() and mixer.conv_state[0].isnan().all()


def random_tokens(mixer, count):
    return torch.randn(count, mixer.width)


def one_key(mixer, count):
    """With beta near 1 and no decay to speak of, every entry of L is nearly 1."""
    x = weakest_decay(mixer, count)
    qkv, _, beta, _ = x.split(mixer.widths, 1)
    key = qkv.chunk(3, 1)[1]
    key[1:], beta[:] = key[0], 6
    return x


def weakest_decay(mixer, count):
    x = random_tokens(mixer, count)
    x.split(mixer.widths, 1)[1].sub_(25)
    return x


def strongest_decay(mixer, count):
    x = random_tokens(mixer, count)
    x.split(mixer.widths, 1)[1].fill_(60_000)
    return x


def sudden_decay(mixer, count):
    """Weak decays after a huge one vanish from a running sum."""
    x = random_tokens(mixer, count)
    decay = x.split(mixer.widths, 1)[1]
    decay[torch.rand(decay.shape) < 0.05] = 60_000
    return x


each_extreme = pytest.mark.parametrize(
    "tokens", [one_key, weakest_decay, strongest_decay, sudden_decay]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_lengths_around_a_chunk_and_shorter_than_the_convolution(device, dtype):
    mixer = mixers.Kda(TritonKernels(device, dtype), heads=1, dim=20, rate=0.1)
    # The second step continues four of them, by 1, 2, 64 and 65 tokens.
    lengths = [1, 2, 63, 64, 130, 131, 193, 194]
    check(mixer, [random_tokens(mixer, length) for length in lengths], chunk=129)


def test_a_head_wider_than_one_program_of_the_scan(device):
    mixer = mixers.Kda(TritonKernels(device, torch.float32), dim=72, lower_bound=-5.0)
    check(mixer, [random_tokens(mixer, 73), random_tokens(mixer, 5)], chunk=70, decoded=1)


@each_gate
@each_extreme
def test_extreme_inputs_in_half_precision(device, tokens, lower_bound):
    mixer = mixers.Kda(TritonKernels(device, torch.float16), heads=1, lower_bound=lower_bound)
    check(mixer, [tokens(mixer, 140)], chunk=140)


def test_errors_do_not_grow_along_a_sequence_that_forgets_nothing(device):
    mixer = mixers.Kda(TritonKernels(device, torch.float16), heads=1)
    check(mixer, [one_key(mixer, 4096)], chunk=2048)


@pytest.mark.gpu
@each_gate
@pytest.mark.parametrize("heads", [16, 32])
def test_real_dimensions(device, heads, lower_bound):
    mixer = mixers.Kda(TritonKernels(device, torch.bfloat16), heads, 128, lower_bound, rate=0.1)
    lengths = [4, 5, 67, 204, 300]
    check(mixer, [random_tokens(mixer, length) for length in lengths], chunk=200, decoded=3)


@pytest.mark.gpu
@each_gate
@each_extreme
def test_extreme_inputs_in_bf16(device, tokens, lower_bound):
    mixer = mixers.Kda(TritonKernels(device, torch.bfloat16), 1, 128, lower_bound)
    check(mixer, [tokens(mixer, 500)], chunk=300, decoded=2)


@pytest.mark.gpu
def test_131072_tokens(device):
    mixer = mixers.Kda(TritonKernels(device, torch.bfloat16), heads=1)
    check(mixer, [one_key(mixer, 131_072)], chunk=131_072)
