"""The dashboard, alerts and autoscalers, against a real Prometheus that scrapes the pods."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest

from tests.deploy.chart import NAMESPACE, render
from tests.deploy.programs import loopback_address, running, wait_for_path
from tests.support.server import wait_until

TIERS = "gateway", "prefill", "decode"
# Queries run with this window in place of theirs, so that the tests need not wait for minutes.
WINDOW = "[2s]"
METRIC = re.compile(r"\b(?:vllm|twinserve):[a-z]\w+")


class Prometheus:
    def __init__(self, http, job):
        self.http, self.job = http, job

    def query(self, text):
        variables = {"$namespace": NAMESPACE, "$job": self.job}
        text = re.sub(r"\[(\d+m|\$__rate_interval)\]", WINDOW, text)
        text = re.sub(r"\$\w+", lambda found: variables[found[0]], text)
        reply = self.http.get("/api/v1/query", params={"query": text})
        assert reply.is_success, reply.text
        return [float(each["value"][1]) for each in reply.json()["data"]["result"]]


@pytest.fixture(scope="module")
def prometheus(cluster, tmp_path_factory):
    """Set up as the operator would, from the ServiceMonitor and the PrometheusRule."""
    folder, release = tmp_path_factory.mktemp("prometheus"), cluster.release
    monitor, service = release.all("ServiceMonitor")["metrics"], release.all("Service")["metrics"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    (endpoint,) = monitor["spec"]["endpoints"]
    (port,) = (p["targetPort"] for p in service["spec"]["ports"] if p["name"] == endpoint["port"])
    targets = [f"{pod.address}:{pod.port(port)}" for tier in TIERS for pod in cluster.pods[tier]]
    job = {
        "job_name": service["metadata"]["name"],
        "metrics_path": endpoint["path"],
        "scrape_interval": "500ms",
        "static_configs": [{"targets": targets, "labels": {"namespace": NAMESPACE}}],
    }
    (folder / "rules").write_text(json.dumps(release.all("PrometheusRule")["metrics"]["spec"]))
    (folder / "config").write_text(json.dumps({"scrape_configs": [job], "rule_files": ["rules"]}))
    address = f"{loopback_address()}:9090"
    flags = (
        f"--config.file={folder}/config",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    )
    with (
        running("prometheus", *flags, log=folder / "log") as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        wait_for_path(process, http, "/-/ready")
        prometheus = Prometheus(http, job["job_name"])
        wait_until(lambda: prometheus.query("up") == [1] * len(targets))
        yield prometheus


def scaling_queries(release):
    scalers = release.all("ScaledObject")
    return {tier: scalers[tier]["spec"]["triggers"][0]["metadata"]["query"] for tier in TIERS}


def request(cluster, prompt_tokens, max_tokens, stream=False):
    body = {"prompt": [3] * prompt_tokens, "max_tokens": max_tokens, "ignore_eos": True}
    return cluster.http.stream("POST", "/v1/completions", json=body | {"stream": stream})


def complete(cluster, prompt_tokens):
    with request(cluster, prompt_tokens, 4) as reply:
        assert reply.is_success


def test_every_query_finds_its_series(cluster, prometheus):
    release = cluster.release
    dashboard = json.loads(release.all("ConfigMap")["dashboard"]["data"]["twinserve.json"])
    graphs = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", [])]
    (group,) = release.all("PrometheusRule")["metrics"]["spec"]["groups"]
    alerts = [rule["expr"] for rule in group["rules"]]
    scalers = list(scaling_queries(release).values())

    complete(cluster, 40)
    selectors = set(re.findall(METRIC.pattern + r"\{.*?\}", " ".join(graphs + alerts + scalers)))
    for query in *selectors, *graphs, *scalers:
        wait_until(partial(prometheus.query, query))
    for query in alerts:
        prometheus.query(query)
    # What is named outside a query: an HPA's metric, or a variable of the dashboard.
    with_hpa = {tier: {"autoscaling": {"enabled": True}} for tier in TIERS}
    named = METRIC.findall(json.dumps([release.objects, render("amd-mori-ep8", with_hpa).objects]))
    assert set(named) == {selector.partition("{")[0] for selector in selectors}


@contextmanager
def frozen(pod):
    """Holds its requests where they are, for Prometheus to see."""
    pod.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        pod.process.send_signal(signal.SIGCONT)


def test_each_signal_follows_its_own_tiers_load(cluster, prometheus):
    queries = scaling_queries(cluster.release)

    def wait_for(**ranges):
        def holds():
            values = {tier: prometheus.query(queries[tier]) for tier in ranges}
            return all(v and ranges[t][0] <= v[0] <= ranges[t][1] for t, v in values.items())

        wait_until(holds)

    idle = dict.fromkeys(TIERS, (0, 0))
    wait_for(**idle)

    # Two prompts that prefill has yet to compute. They would fill a fifth of decode's pages.
    with ThreadPoolExecutor(2) as threads, frozen(cluster.pods["prefill"][0]):
        replies = [threads.submit(complete, cluster, 1600) for _ in range(2)]
        wait_for(prefill=(3200, 3201), decode=(0.19, 0.21), gateway=(2, 2.1))
    for reply in replies:
        reply.result()
    wait_for(**idle)

    # Streams that have begun. They fill half of decode's slots, and ask nothing of prefill.
    with ExitStack() as streams:
        for _ in range(8):
            lines = streams.enter_context(request(cluster, 2, 2000, stream=True)).iter_lines()
            streams.callback(lines.close)
            next(lines)
        with frozen(cluster.pods["decode"][0]):
            wait_for(prefill=(0, 0.1), decode=(0.5, 1), gateway=(8, 8.1))
    wait_for(**idle)
