import json

import pytest
import transformers

from tests.support.server import SMOLLM, SPLIT, serve
from tests.support.tiny_models import build
from tests.telemetry.support import ADMIN_KEY, KEY, MODEL_NAME, SECRET_WORD, collect_over_http


@pytest.fixture(scope="session")
def collector():
    with collect_over_http() as collector:
        yield collector


@pytest.fixture(scope="session")
def server(tmp_path_factory, collector):
    """A split hybrid model with keys, an expert recorder, traces and JSON logs."""
    folder = tmp_path_factory.mktemp("observed")
    build("bailing_hybrid", vocab_size=49152).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    flags = "--served-model-name", MODEL_NAME, "--expert-distribution-recorder-mode", "stat"
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "TWINSERVE_API_KEY": KEY,
        "TWINSERVE_ADMIN_KEY": ADMIN_KEY,
        "TWINSERVE_LOG_FORMAT": "json",
    }
    with serve(folder, *SPLIT, *flags, env=environment, key=KEY) as server:
        yield server
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(line.keys() >= {"time", "level", "service", "message"} for line in lines)
    assert not any(secret in server.log for secret in (KEY, ADMIN_KEY, SECRET_WORD))
