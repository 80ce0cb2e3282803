"""Who may join a cluster, and under what address."""

import asyncio
import signal
import socket
import subprocess
import sys
import time

import pytest
import redis

from benchmarks.chaos import ask
from benchmarks.local_cluster import TOKEN, free_port
from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import MODEL, Stack, eventually
from tests.support.server import PATIENCE_S, TWINSERVE, wait_until
from tests.support.tiny_models import edit_config, edit_tensors, random_prompt
from twinserve_cli.membership import advertised_address, check_endpoint
from twinserve_common.errors import StartupError
from twinserve_common.identity import config_digest, fingerprint
from twinserve_common.registry import INDEX_KEY, Lease, Registry, lease_key
from twinserve_common.settings import ClusterSecurity, WorkerEndpoint

# torchrun's store would listen on every interface, but it shares one that is already on its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys, torch.distributed.run
port = int(sys.argv.pop(1))
listener = socket.create_server(("127.0.0.1", port)).detach()
store = torch.distributed.TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener
)
torch.distributed.run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def test_workers_of_several_ranks_serve_and_drain_alone_or_under_torchrun(
    new_cluster, monkeypatch, threads
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, free_port(), "--nproc-per-node=2"]
    body = {"prompt": random_prompt(40), "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with new_cluster() as cluster:
        cluster.add("gateway")
        prefill = cluster.add("prefill", "--tp-size", 2)
        decode = cluster.add(
            "decode", "--dp-size", 2, program=[*torchrun, "--no-python", TWINSERVE]
        )
        for member in cluster.members:
            member.wait_until_ready()
        coming = threads.submit(ask, cluster.http, body | {"max_tokens": 150})
        wait_until(lambda: any(w["role"] == "decode" and w["running"] for w in cluster.report()))
        assert len({worker["fingerprint"] for worker in cluster.report()}) == 1
        prefill.process.terminate()
        decode.drain()  # torchrun's own status is not 0 after a signal.
        assert coming.result()[-2:] == ["length", 150]
        assert prefill.process.wait(60) == 0
        assert "twinserve_engine" not in decode.log.read_text() + prefill.log.read_text()


def test_a_gateway_takes_only_fresh_signed_leases_of_its_own_model(
    new_cluster, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text("{}")
    names = "genuine", "another token", "another model", "another config", "redirected", "copied"
    workers = {name: ScriptedWorker() for name in names}
    with new_cluster() as cluster, Stack(tmp_path, *workers.values(), start=False) as stack:
        cluster.redis.wait_until_ready()
        client = redis.from_url(cluster.redis_url)

        async def announce(name, token=TOKEN, **changes):
            fields = {"model_names": {MODEL}, "config_digest": config_digest(tmp_path)}
            fields |= {"address": workers[name].address, "fingerprint": "scripted"} | changes
            registry = Registry(cluster.redis_url, token)
            await registry.renew(Lease(worker_id=workers[name].id, **fields))
            client.persist(lease_key(workers[name].id))
            await registry.close()

        async def follow():
            registry = Registry(cluster.redis_url, TOKEN)
            try:
                await asyncio.wait_for(stack.gateway.follow(registry), 1.5)
            except TimeoutError:
                await registry.close()

        stack.run(announce("genuine"))
        stack.run(announce("another token", token="a guess"))
        stack.run(announce("another model", model_names={"another"}))
        stack.run(announce("another config", config_digest="0"))
        stack.run(announce("redirected", address="127.0.0.1:1"))
        key, address = lease_key(workers["redirected"].id), workers["redirected"].address
        client.set(key, client.get(key).replace(b"127.0.0.1:1", address.encode()))
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() - 3600)
            stack.run(announce("copied"))
        client.set(lease_key("noise"), b"\xff")
        client.sadd(INDEX_KEY, "noise", b"\xff")

        stack.run(follow())
        eventually(lambda: stack.http.get("/health").status_code == 200)
        joined = {each["address"] for each in stack.http.get("/v1/workers").json()["data"]}
        assert joined == {workers["genuine"].address}
        client.close()


def test_the_fingerprint_sees_one_tuned_tensor_a_dtype_and_the_config(editable):
    _, folder = editable("llama")

    def current(dtype="float32"):
        return fingerprint(folder, [folder / "model.safetensors"], [dtype])

    def tune(tensors):
        return tensors | {name: tensors[name] * 1.001}

    original, name = current(), "model.layers.2.self_attn.v_proj.weight"
    edit_tensors(folder, dict)
    edit_config(folder, transformers_version="1.0")
    assert current() == original != current("bfloat16")
    edit_tensors(folder, tune)
    assert (tuned := current()) != original
    edit_config(folder, rms_norm_eps=0.5)
    assert current() != tuned


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ({}, "127.0.0.1:7"),
        ({"host": "::1"}, "[::1]:7"),
        ({"host": "0.0.0.0", "advertise_address": "pod"}, "pod:7"),
        ({"advertise_address": "pod:9"}, "pod:9"),
        ({"advertise_address": "fd00::1"}, "[fd00::1]:7"),
        ({"advertise_address": "[fd00::1]:9"}, "[fd00::1]:9"),
        ({"host": "0.0.0.0", "redis": "redis://127.0.0.1"}, f"{socket.gethostname()}:7"),
    ],
)
def test_the_advertised_address(endpoint, expected):
    assert advertised_address(WorkerEndpoint(**endpoint), 7) == expected


@pytest.mark.parametrize(
    ("endpoint", "message"),
    [
        ({"host": "0.0.0.0"}, "set --cluster-token"),
        ({"advertise_address": "0.0.0.0"}, "not a HOST"),
        ({"advertise_address": "pod:port"}, "not a HOST"),
        ({"redis": "redis://:se/cret@127.0.0.1"}, "percent-encoded"),
        ({"redis": "redis://user:12#cret@127.0.0.1"}, "percent-encoded"),
        ({"redis": ":secret@127.0.0.1"}, "must look like"),
        ({"redis": "redis://127.0.0.1?pasword=secret"}, "an option"),
    ],
)
def test_a_bad_endpoint_is_refused_without_its_password(endpoint, message):
    with pytest.raises(StartupError, match=message) as caught:
        check_endpoint(WorkerEndpoint(**endpoint), ClusterSecurity())
    assert "cret" not in str(caught.value)


def test_a_token_or_a_waiver_allows_exposure():
    exposed = {"host": "0.0.0.0", "advertise_address": "pod"}
    check_endpoint(WorkerEndpoint(**exposed), ClusterSecurity(TOKEN))
    check_endpoint(WorkerEndpoint(**exposed, allow_unauthenticated=True), ClusterSecurity())


def test_the_command_refuses_exposure_before_it_looks_for_the_model(tmp_path):
    command = [
        TWINSERVE,
        "decode",
        tmp_path,
        "--redis",
        "redis://127.0.0.1:1",
        "--host",
        "0.0.0.0",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and result.stderr.startswith("error: --host 0.0.0.0 would be")


def test_a_worker_that_is_still_loading_handles_sigterm(tmp_path):
    """A container's first process ignores the signals that it does not handle."""
    program = """
import signal
from twinserve_cli import main, worker
worker.load_for_role = lambda *_: signal.raise_signal(signal.SIGTERM)
main.main()
"""
    arguments = "decode", tmp_path, "--port", "0", "--redis", f"redis://127.0.0.1:{free_port()}"
    worker = subprocess.run([sys.executable, "-c", program, *arguments], timeout=PATIENCE_S)
    assert worker.returncode == 128 + signal.SIGTERM
