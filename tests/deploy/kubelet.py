"""Runs a rendered chart's pods as local processes, each on a loopback address of its own."""

import base64
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import httpx
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.deploy.programs import loopback_address
from tests.support.programs import require
from tests.support.server import PATIENCE_S, wait_until

# Set as `listenAddress`, so that no pod listens beyond loopback.
OWN_ADDRESS = "$(POD_IP)"


class Pod:
    """Commands, variables and probes come from the spec. Only addresses and mounts are local."""

    def __init__(self, spec, secrets, services, folder):
        (self.container,) = spec["containers"]
        self.address, self.grace_s = loopback_address(), spec.get("terminationGracePeriodSeconds")
        self.folder = folder / f"{self.container['name']}-{self.address}"
        self.folder.mkdir()
        self.log = self.folder / "log"
        self._services, self._variables = services, {}
        for entry in self.container["env"]:
            self._variables[entry["name"]] = self._value(entry, secrets)

    def start(self):
        command = list(map(self._localize, self.container["command"] + self.container["args"]))
        assert "0.0.0.0" not in " ".join(command)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self._environment(), cwd=self.folder, stdout=log, stderr=log
            )
        return self

    def mounted(self, path):
        return self.folder / path.lstrip("/")

    def port(self, name):
        ports = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        return ports.get(name, name)

    def url(self, port):
        return f"http://{self.address}:{self.port(port)}"

    def passes(self, probe):
        try:
            match self.container[probe]:
                case {"httpGet": {"port": port, "path": path}}:
                    return httpx.get(self.url(port) + path, trust_env=False).is_success
                case {"grpc": {"port": port} as check}:
                    direct = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
                    with grpc.insecure_channel(f"{self.address}:{port}", direct) as channel:
                        request = HealthCheckRequest(service=check.get("service"))
                        reply = HealthStub(channel).Check(request, timeout=5)
                    return reply.status == HealthCheckResponse.SERVING
                case {"tcpSocket": {"port": port}}:
                    with socket.create_connection((self.address, self.port(port))):
                        return True
                case {"exec": {"command": command}}:
                    return subprocess.run(command, env=self._environment()).returncode == 0
        except (httpx.TransportError, grpc.RpcError, ConnectionError):
            return False

    def wait_until_ready(self):
        wait_until(
            lambda: self.process.poll() is not None or self.passes("startupProbe"), PATIENCE_S
        )
        assert self.passes("readinessProbe"), self.log.read_text()
        assert self.passes("livenessProbe")

    def _value(self, entry, secrets):
        match entry.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"secretKeyRef": {"name": name, "key": key}}:
                return secrets[name][key]
        return self._localize(entry["value"])

    def _localize(self, text):
        text = re.sub(r"\$\((\w+)\)", lambda found: self._variables[found[1]], text)
        for name, address in self._services.items():
            text = text.replace(f"{name}:", f"{address}:")
        mounts = [each["mountPath"] for each in self.container.get("volumeMounts", [])]
        # Not /tmp, where the test's own model is.
        is_mounted = any(text.startswith(mount) for mount in mounts if mount != "/tmp")
        return str(self.mounted(text)) if is_mounted else text

    def _environment(self):
        folders = Path(sys.executable).parent, Path(require("redis-server")).parent
        image = {
            "PATH": os.pathsep.join(map(str, folders)),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "PYTHONUNBUFFERED": "1",
            # Kernels that other tests have compiled.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        return image | self._variables


class Kubelet:
    def __init__(self, release, folder):
        self.release, self._folder = release, folder
        self.secrets = {
            each["metadata"]["name"]: {
                key: base64.b64decode(value).decode() for key, value in each["data"].items()
            }
            for each in release.all("Secret").values()
        }
        self.pods = {name: [] for name in release.pods()}
        self.started = []

    def new_pod(self, name):
        services = {
            service["metadata"]["name"]: self.pods[component][0].address
            for component, service in self.release.all("Service").items()
            if self.pods.get(component)
        }
        return Pod(self.release.pods()[name]["spec"], self.secrets, services, self._folder)

    def scale(self, **replicas):
        """The oldest pods go first, and must drain. Returns when the rest are ready."""
        leaving = []
        for name, count in replicas.items():
            pods = self.pods[name]
            while len(pods) < count:
                pods.append(self.new_pod(name).start())
                self.started.append(pods[-1])
            while len(pods) > count:
                leaving.append(pods.pop(0))
                leaving[-1].process.terminate()
        for pod in leaving:
            assert pod.process.wait(pod.grace_s) == 0, pod.log.read_text()
        for name in replicas:
            for pod in self.pods[name]:
                pod.wait_until_ready()

    def close(self):
        for pod in self.started:
            pod.process.kill()
            pod.process.wait()
