"""The chart against a real API server, in namespaces at the restricted pod security level."""

import base64

import pytest

from tests.deploy.api_server import api_server
from tests.deploy.chart import CHART, EXAMPLES, RELEASE, Release, helm


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        yield api


class Namespace:
    def __init__(self, api, name):
        self._api, self._name = api, name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()

    def helm(self, verb, *flags, values=None):
        arguments = verb, RELEASE, CHART, "-n", self._name, "-o", "json", *flags
        return Release.parse(helm(*arguments, values=values, kubeconfig=self._api.kubeconfig))

    def try_pod(self, template):
        """The level is enforced on pods alone, and no controller is here to make them."""
        pod = {"metadata": template["metadata"] | {"name": "trial"}, "spec": template["spec"]}
        path = f"/api/v1/namespaces/{self._name}/pods?dryRun=All&fieldValidation=Strict"
        return self._api.post(path, json=pod)

    def secrets(self):
        reply = self._api.get(f"/api/v1/namespaces/{self._name}/secrets?fieldSelector=type=Opaque")
        return {k: v for secret in reply.json()["items"] for k, v in secret["data"].items()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_and_upgrades(api, example):
    namespace = Namespace(api, example)
    namespace.helm("install", "-f", EXAMPLES[example])
    before = namespace.secrets()
    changes = {"image": {"version": "next"}, "prefill": {"replicas": 3}}
    release = namespace.helm("upgrade", "-f", EXAMPLES[example], values=changes)
    assert namespace.secrets() == before
    for template in release.pods().values():
        assert (reply := namespace.try_pod(template)).is_success, reply.text


def test_one_value_is_enough_and_only_a_given_key_changes(api):
    namespace, values = Namespace(api, "plain"), {"model": "owner/name"}
    first = namespace.helm("install", values=values)
    generated = namespace.secrets()
    assert len(set(generated.values())) == 4

    second = namespace.helm("upgrade", values=values | {"auth": {"apiKeys": ["one", "two"]}})
    assert namespace.secrets() == generated | {"api-key": base64.b64encode(b"one two").decode()}
    restarted = {name for name, pod in second.pods().items() if pod != first.pods()[name]}
    assert restarted == {"gateway"}

    as_root = second.pods()["decode"]
    as_root["spec"]["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in namespace.try_pod(as_root).text

    namespace.helm("upgrade", values=values)
    keys = {generated["api-key"], base64.b64encode(b"one two").decode()}
    assert namespace.secrets()["api-key"] not in keys


def test_turning_autoscaling_on_keeps_the_replicas_that_are_running(api):
    namespace, values = Namespace(api, "scaling"), {"model": "owner/name"}
    namespace.helm("install", values=values | {"decode": {"replicas": 6}})
    scaled = {"decode": {"autoscaling": {"enabled": True}}, "monitoring": {"serviceMonitor": True}}
    namespace.helm("upgrade", values=values | scaled)
    deployments = api.get("/apis/apps/v1/namespaces/scaling/deployments").json()["items"]
    assert [d["spec"]["replicas"] for d in deployments if "decode" in d["metadata"]["name"]] == [6]
