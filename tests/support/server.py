"""A real `twinserve serve`, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

TWINSERVE = str(Path(sys.executable).with_name("twinserve"))
# For hangs: far above any time that is expected.
PATIENCE_S = 120
SPLIT = ("--prefill", "1", "--decode", "1")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Scored:
    token_ids: list[int]
    logprobs: list[float]
    top: list[dict[int, float]]


def _token_id(token):
    return int(token.removeprefix("token_id:"))


class Server:
    def __init__(self, process, url, grpc_address, curl_line, key, verify):
        self.process, self.url, self.grpc_address = process, url, grpc_address
        self.curl_line = curl_line
        self.http = httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {key}"}, verify=verify, timeout=30
        )
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=verify),
        )
        self.model = self.client.models.list().data[0].id

    def complete(self, prompt, max_tokens, temperature=0, **extra):
        (choice,) = self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            logprobs=5,
            extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True} | extra,
            timeout=120,
        ).choices
        logprobs = choice.logprobs
        assert len(logprobs.tokens) == max_tokens
        return Scored(
            [_token_id(token) for token in logprobs.tokens],
            logprobs.token_logprobs,
            [{_token_id(k): v for k, v in top.items()} for top in logprobs.top_logprobs],
        )

    def workers(self):
        return self.http.get("/v1/workers").json()["data"]

    def wait_until_idle(self):
        wait_until(lambda: hold_nothing(self.workers()))


def hold_nothing(workers):
    """Takes the entries of /v1/workers."""
    held = "running", "waiting", "pages_in_use", "slots_in_use"
    return not any(worker[key] for worker in workers for key in held)


def wait_until(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def serve_command(model, *flags):
    return [TWINSERVE, "serve", str(model), "--port", "0", "--grpc-port", "0", *map(str, flags)]


@contextmanager
def serve(model, *flags, env=None, key="none", verify=True, may_crash=False):
    """Fails if the server logs a traceback, unless it `may_crash`."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            serve_command(model, *flags),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | (env or {}),
        ) as process,
    ):
        try:
            ready = re.search(r"at (http\S+) \(gRPC: (\S+)\)", process.stdout.readline())
            assert ready, "the server did not start"
            yield (
                server := Server(process, *ready.groups(), process.stdout.readline(), key, verify)
            )
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()
                log.seek(0)
                print(logged := log.read())
        server.log = logged
        assert may_crash or "Traceback" not in logged
