"""A real kube-apiserver and etcd on loopback. There are no controllers, so nothing runs."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager

import httpx

from tests.deploy.programs import loopback_address, running, wait_for_path
from tests.support.certificates import write_certificates

# Their own schemas are not vendored, so these accept any spec.
CUSTOM_KINDS = {
    "gateway.networking.k8s.io/v1": ["HTTPRoute", "GRPCRoute"],
    "keda.sh/v1alpha1": ["ScaledObject"],
    "leaderworkerset.x-k8s.io/v1": ["LeaderWorkerSet"],
    "monitoring.coreos.com/v1": ["ServiceMonitor", "PrometheusRule"],
}
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@contextmanager
def api_server(folder):
    """Yields an HTTP client, with the path of a `kubeconfig` as an attribute."""
    address, token = loopback_address(), secrets.token_hex()
    ca, certificate, key = write_certificates(folder / "tls")
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters")
    url, store, peer = f"https://{address}:6443", f"http://{address}:2379", f"http://{address}:2380"
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server = {
        "etcd-servers": store,
        "bind-address": address,
        "advertise-address": address,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "anonymous-auth": "false",
        "service-account-issuer": url,
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
    }
    trust = ssl.create_default_context(cafile=ca)
    trust.check_hostname = False
    with ExitStack() as cleanup:
        for name, flags in ("etcd", etcd), ("kube-apiserver", server):
            arguments = [f"--{flag}={value}" for flag, value in flags.items()]
            process = cleanup.enter_context(running(name, *arguments, log=folder / f"{name}.log"))
        headers = {"Authorization": f"Bearer {token}"}
        api = httpx.Client(base_url=url, headers=headers, verify=trust, trust_env=False, timeout=30)
        cleanup.callback(api.close)
        api.kubeconfig = folder / "kubeconfig"
        api.kubeconfig.write_text(json.dumps(_kubeconfig(url, ca, token)))
        wait_for_path(process, api, "/readyz")
        for api_version, kinds in CUSTOM_KINDS.items():
            for kind in kinds:
                api.post(_DEFINITIONS, json=_definition(api_version, kind)).raise_for_status()
                wait_for_path(process, api, f"/apis/{api_version}/{kind.lower()}s")
        yield api


def _kubeconfig(url, ca, token):
    cluster = {"server": url, "certificate-authority": str(ca), "tls-server-name": "twinserve"}
    return {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def _definition(api_version, kind):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
