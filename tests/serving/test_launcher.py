"""Starting and stopping, as a person does it."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import huggingface_hub
import psutil
import pytest
import torch

from tests.support.server import SMOLLM, SPLIT, serve, serve_command, wait_until
from tests.support.tiny_models import edit_config


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(*command):
    result = subprocess.run(serve_command(*command), capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return line


def test_the_printed_curl_line_and_the_openai_client_chat():
    with serve(SMOLLM) as server:
        reply = subprocess.run(server.curl_line, shell=True, capture_output=True, check=True)
        assert json.loads(reply.stdout)["choices"][0]["message"]["content"]
        answer = server.client.chat.completions.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
        assert "Paris" in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_decode_gives_way_to_prefill_and_no_process_outlives_the_launcher(tiny, how):
    with serve(tiny("llama")[1], *SPLIT) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert {worker["pid"] for worker in server.workers()} == {child.pid for child in children}
        assert len(children) == 2
        niceness = {each["role"]: psutil.Process(each["pid"]).nice() for each in server.workers()}
        assert niceness["decode"] > niceness["prefill"] or torch.cuda.is_available()
        server.process.send_signal(how)
        assert server.process.wait(30) == (0 if how == signal.SIGINT else -how)
        wait_until(lambda: all(map(is_gone, children)))


def test_a_dead_worker_comes_back_as_it_was_and_sigterm_waits_for_the_reply(editable):
    _, folder = editable("kimi_linear")
    edit_config(folder, max_position_embeddings=10**6)  # So that free memory decides the pool.

    def decode():
        return next(worker for worker in server.workers() if worker["role"] == "decode")

    with serve(folder, "--mem-fraction-static", 0.2) as server, ThreadPoolExecutor() as clients:
        ask = partial(server.complete, [3, 4, 5], 400, temperature=1, seed=1)
        expected, before = ask(), decode()
        reply = clients.submit(ask)
        wait_until(lambda: decode()["pages_in_use"] > 1)
        psutil.Process(before["pid"]).kill()
        assert reply.result() == expected
        assert (after := decode())["pid"] != before["pid"] and after["pages"] == before["pages"]
        reply = clients.submit(ask)
        wait_until(lambda: decode()["running"])
        server.process.terminate()
        assert reply.result() == expected and server.process.wait(30) == 0


def test_an_unsupported_model_is_one_line(editable):
    _, folder = editable("llama")
    edit_config(folder, model_type="mamba")
    assert "'mamba' is not supported" in refusal(folder, *SPLIT)


def test_a_lack_of_memory_is_one_line(tiny):
    assert "not enough memory" in refusal(tiny("llama")[1], "--max-total-tokens", 10**11)


def test_a_port_in_use_is_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in refusal(tiny("llama")[1], "--port", port)


def test_ctrl_c_while_the_tokenizer_loads_stops_quietly(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # So that the tokenizer is not cached.
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(serve_command(SMOLLM), **options) as process:
        launcher = psutil.Process(process.pid)
        wait_until(lambda: len(launcher.children()) == 2)  # The worker, and the tokenizer's export.
        children = launcher.children()
        os.killpg(process.pid, signal.SIGINT)
        assert "error" not in process.communicate(timeout=30)[1].lower()
    assert process.returncode == 0
    wait_until(lambda: all(map(is_gone, children)))
