import base64
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.local_cluster import REDIS_PASSWORD, TOKEN, LocalCluster, free_port
from tests.cluster.proxy import Proxy
from tests.support.programs import require
from tests.support.server import wait_until

FLAGS = "--max-total-tokens 512 --chunked-prefill-size 16 --drain-timeout 2 --stall-timeout 4"
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, numba=None, triton=None);"
    "from twinserve_cli.main import main; main()"
)


class PacedCluster(LocalCluster):
    """Each worker is reached through a proxy, and can be slowed down."""

    def add_paced(self, role):
        port = free_port()
        proxy, pace = Proxy(port), self.folder / f"pace-{port}"
        pace.touch()
        worker = self.add(
            role,
            *FLAGS.split(),
            f"--advertise-address=127.0.0.1:{proxy.port}",
            program=[sys.executable, "-P", Path(__file__).with_name("paced_worker.py"), pace],
            port=port,
        )
        worker.proxy, worker.pace = proxy, pace

    @property
    def all_workers(self):
        return [worker for tier in self.workers.values() for worker in tier]

    def pace(self, role, seconds):
        for worker in self.workers[role]:
            worker.pace.write_text(str(seconds))

    def restore(self):
        for member in self.members:
            if member.process.poll() is None:
                member.thaw()
            else:
                member.start()
        for role in self.workers:
            self.pace(role, 0)
        self.wait_until_serving(*self.all_workers)
        wait_until(self.is_idle)


@pytest.fixture(scope="session")
def new_cluster(tiny, tmp_path_factory):
    require("redis-server")
    model = tmp_path_factory.mktemp("model")
    shutil.copytree(tiny("bailing_hybrid")[1], model, dirs_exist_ok=True)
    # A token for each byte, so that replies have text for grammars and stop strings.
    (model / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    )
    (model / "tokenizer_config.json").write_text("{}")
    return lambda: PacedCluster(model, tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="module")
def shared_cluster(new_cluster):
    with new_cluster() as cluster:
        cluster.add(
            "gateway", "--worker-wait-timeout=120", program=[sys.executable, "-c", WITHOUT_TORCH]
        )
        for role in [*cluster.workers] * 2:
            cluster.add_paced(role)
        yield cluster
    for worker in cluster.all_workers:
        worker.proxy.close()
    for member in cluster.members:
        log = member.log.read_text()
        assert not any(word in log for word in ("Traceback", TOKEN, REDIS_PASSWORD)), log


@pytest.fixture
def cluster(shared_cluster):
    """Two workers of each tier, all serving and idle."""
    shared_cluster.restore()
    return shared_cluster


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool
