import shutil

import httpx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.deploy.chart import render
from tests.deploy.kubelet import OWN_ADDRESS, Kubelet
from tests.support.server import PATIENCE_S
from tests.support.tiny_models import VOCAB


@pytest.fixture(scope="package")
def cluster(tiny, tmp_path_factory):
    """The CPU example with a tiny model. `http` calls its gateway."""
    folder = tmp_path_factory.mktemp("pods")
    model = shutil.copytree(tiny("bailing_hybrid")[1], folder / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    values = {
        "model": str(model),
        "servedModelName": "tiny",
        "listenAddress": OWN_ADDRESS,
        "workerOptions": {
            "max-total-tokens": 16384,
            "max-running-requests": 16,
            "expert-distribution-recorder-mode": "stat",
        },
        "gateway": {"autoscaling": {"enabled": True}},
        "prefill": {"autoscaling": {"enabled": True, "minReplicas": 0}},
        "decode": {"autoscaling": {"enabled": True}},
        "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
    }
    cluster = Kubelet(render("cpu-granite", values), folder)
    (cluster.keys,) = cluster.secrets.values()
    try:
        # A gateway is ready with no workers, or no request could reach it to wake them.
        cluster.scale(redis=1, gateway=1)
        cluster.scale(prefill=1, decode=1)
        with httpx.Client(
            base_url=cluster.pods["gateway"][0].url("http"),
            headers={"Authorization": f"Bearer {cluster.keys['api-key']}"},
            timeout=PATIENCE_S,
            trust_env=False,
        ) as cluster.http:
            yield cluster
    finally:
        cluster.close()
    for pod in cluster.started:
        log = pod.log.read_text()
        assert not any(word in log for word in ("Traceback", *cluster.keys.values())), log
