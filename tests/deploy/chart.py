"""The chart, as helm renders it."""

import json
import os
import subprocess
from dataclasses import dataclass

import yaml

from tests.deploy.programs import ROOT
from tests.support.programs import require

CHART = ROOT / "helm/twinserve"
EXAMPLES = {path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))}
RELEASE, NAMESPACE = "llm", "serving"


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Reaches no cluster but that of `kubeconfig`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
    done = subprocess.run(
        [require("helm"), *map(str, arguments), *(["-f", "-"] if values else [])],
        input=json.dumps(values),
        capture_output=True,
        text=True,
        env=environment | {"KUBECONFIG": str(kubeconfig)},
    )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


@dataclass(frozen=True)
class Release:
    objects: list[dict]
    notes: str

    @classmethod
    def parse(cls, output):
        release = json.loads(output)
        manifests = release["manifest"], *(hook["manifest"] for hook in release["hooks"])
        objects = [each for text in manifests for each in yaml.safe_load_all(text) if each]
        return cls(objects, release["info"]["notes"])

    def all(self, kind):
        """By component."""
        return {_component(each): each for each in self.objects if each["kind"] == kind}

    def pods(self):
        """Templates by component. A worker's other nodes are "ROLE-follower"."""
        pods = {name: each["spec"]["template"] for name, each in self.all("Deployment").items()}
        for name, each in self.all("LeaderWorkerSet").items():
            group = each["spec"]["leaderWorkerTemplate"]
            pods |= {name: group["leaderTemplate"], f"{name}-follower": group["workerTemplate"]}
        return pods | self.all("Pod")

    def container(self, name):
        (container,) = self.pods()[name]["spec"]["containers"]
        return container


def _component(resource):
    return resource["metadata"]["labels"]["app.kubernetes.io/component"]


def render(example=None, values=None):
    files = ["-f", EXAMPLES[example]] if example else []
    flags = "-n", NAMESPACE, "--dry-run=client", "-o", "json"
    return Release.parse(helm("install", RELEASE, CHART, *flags, *files, values=values))
