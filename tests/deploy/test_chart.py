"""What can be told from the rendered chart alone."""

import re
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import typer.main
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tests.deploy.chart import CHART, EXAMPLES, HelmError, helm, render
from tests.deploy.kubelet import Kubelet
from tests.deploy.programs import ROOT
from tests.support.certificates import write_certificates
from twinserve_cli import options
from twinserve_cli.main import app
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity
from twinserve_engine.ranks.topology import Topology

MODEL = {"model": "owner/name"}


def flags_of(container):
    """As the real command line reads them."""
    role, *arguments = container["args"]
    return typer.main.get_command(app).commands[role].make_context(role, arguments).params


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_lints_and_its_commands_parse(example):
    helm("lint", "--strict", CHART, "-f", EXAMPLES[example])
    release = render(example)
    flags_of(release.container("gateway"))
    for role in options.ROLES:
        container = release.container(role)
        topology = Topology(options.worker_settings(flags_of(container), role).parallelism)
        if example != "cpu-granite":
            group = release.all("LeaderWorkerSet").get(role)
            nodes = group["spec"]["leaderWorkerTemplate"]["size"] if group else 1
            (gpus,) = container["resources"]["limits"].values()
            assert gpus * nodes == topology.size


def test_a_tiers_options_win_even_when_false_or_zero():
    shared = {
        "disable-prefix-cache": True,
        "ep-num-redundant-experts": 8,
        "context-length": 1 << 20,
    }
    own = {"disable-prefix-cache": False, "ep-num-redundant-experts": 0}
    release = render(values=MODEL | {"workerOptions": shared, "decode": {"options": own}})
    for role, expected in ("prefill", shared), ("decode", shared | own):
        flags = flags_of(release.container(role))
        assert {name: flags[name.replace("-", "_")] for name in expected} == expected


def test_an_upgrade_leaves_replicas_to_the_autoscaler():
    release = render("amd-mori-ep8")
    fixed = {name for name, each in release.all("Deployment").items() if "replicas" in each["spec"]}
    assert fixed == {"gateway", "prefill", "redis"}
    assert list(release.all("HorizontalPodAutoscaler")) == ["decode"]


@pytest.mark.parametrize(("startup", "scale_down"), [(900, 60), (60, 900)])
def test_a_woken_tier_is_not_put_back_to_sleep_while_it_loads(startup, scale_down):
    values = {
        "startupSeconds": startup,
        "autoscaler": {"scaleDownSeconds": scale_down},
        "decode": {"autoscaling": {"enabled": True, "minReplicas": 0}},
    }
    scaler = render(values=MODEL | values).all("ScaledObject")["decode"]
    assert scaler["spec"]["cooldownPeriod"] == 900


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "set `model`"),
        ({"decode": {"replica": 2}}, "'replica' not allowed"),
        ({"decode": {"parallelism": {"tpSize": 8, "nodes": 3}}}, r"nodes \(3\) must divide tpSize"),
        ({"decode": {"options": {"tp-size": 2}}}, "see `parallelism`"),
        ({"gateway": {"autoscaling": {"minReplicas": 0}}}, "minReplicas"),
        ({"redis": {"url": "redis://:password@host"}}, "use redis.urlSecret"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"route": {"hostnames": ["llm.example.com"]}}, "need route.parentRefs"),
        (
            {
                "autoscaler": {"kind": "hpa"},
                "prefill": {"autoscaling": {"enabled": True, "minReplicas": 0}},
            },
            "needs autoscaler.kind keda",
        ),
    ],
)
def test_bad_values_are_named(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(values=MODEL | values)


def test_probes_work_under_mutual_tls(tmp_path):
    release = render(values=MODEL | {"auth": {"clusterTlsSecret": "tls"}})
    pod = Kubelet(release, tmp_path).new_pod("decode")
    ca, certificate, key = write_certificates(tmp_path / "tls")
    (mount := pod.mounted("/etc/twinserve")).mkdir(parents=True)
    for name, source in {"ca.crt": ca, "tls.crt": certificate, "tls.key": key}.items():
        shutil.copy(source, mount / name)

    server, draining = grpc.server(ThreadPoolExecutor(1)), health.HealthServicer()
    draining.set("", HealthCheckResponse.NOT_SERVING)
    draining.set("liveness", HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(draining, server)
    credentials = ClusterCredentials(ClusterSecurity(None, certificate, key, ca))
    server.add_secure_port(f"{pod.address}:{pod.port('worker')}", credentials.server_tls)
    server.start()
    try:
        assert pod.passes("livenessProbe")
        assert not pod.passes("readinessProbe")
    finally:
        server.stop(None).wait()
    assert not pod.passes("livenessProbe")


def test_the_images_install_what_the_wheel_requires():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, groups = config["project"], config["dependency-groups"]
    needed = [each for each in project["dependencies"] if not re.match(r"(torch|triton)\b", each)]
    _, numba = groups["worker"]
    assert sorted([*groups["gateway"], numba]) == sorted(needed)
    dockerfile = (ROOT / "Dockerfile").read_text()
    for extra in "nixl", "mori":
        (requirement,) = project["optional-dependencies"][extra]
        assert f"'{requirement.partition(';')[0]}'" in dockerfile
    assert f"appVersion: {project['version']}\n" in (CHART / "Chart.yaml").read_text()
