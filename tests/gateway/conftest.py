import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack
from tests.gateway.vocabularies import SMOLLM, reference, write_bare_config


@pytest.fixture(scope="session")
def shared_stack():
    with Stack(SMOLLM, ScriptedWorker()) as stack:
        yield stack


@pytest.fixture
def stack(shared_stack):
    """SmolLM2's tokenizer in front of one worker, which every test must leave with nothing."""
    shared_stack.worker.reset()
    yield shared_stack
    shared_stack.wait_until_idle()


@pytest.fixture
def say(stack):
    """Scripts the reply as this text and then EOS, and returns its tokens."""

    def script(text):
        stack.worker.script = [*reference(SMOLLM).encode(text), reference(SMOLLM).eos_token_id]
        return stack.worker.script

    return script


@pytest.fixture
def bare_model(tmp_path):
    return write_bare_config(tmp_path, eos_token_id=2)


@pytest.fixture
def split(bare_model):
    """No tokenizer, a prefill worker and a decode worker."""
    with Stack(bare_model, ScriptedWorker(["prefill"]), ScriptedWorker(["decode"])) as stack:
        yield stack
