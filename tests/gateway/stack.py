"""A real gateway and scripted workers on a background loop, for plain blocking tests."""

import asyncio
import socket
import threading
import time

import grpc
import httpx
import openai
import orjson
import uvloop

from twinserve.v1.inference_pb2_grpc import InferenceServiceStub
from twinserve_common.settings import GatewaySettings
from twinserve_gateway.server import Gateway

MODEL = "scripted"
# Only a test that has already failed waits this long.
PATIENCE_S = 30


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def events(lines):
    """The JSON of each server-sent event. The stream must end with [DONE]."""
    *payloads, done = [line.removeprefix("data: ") for line in lines if line]
    assert done == "[DONE]"
    return [orjson.loads(payload) for payload in payloads]


class Stack:
    def __init__(self, model, *workers, start=True, **settings):
        self._settings = settings
        self.workers = workers
        self.worker = workers[0]
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        for worker in workers:
            self.run(worker.start())
        self.gateway = self.make_gateway(model)
        url = f"http://127.0.0.1:{self.gateway.port}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.channel = grpc.insecure_channel(
            f"127.0.0.1:{self.gateway.grpc_port}", [("grpc.enable_http_proxy", 0)]
        )
        self.grpc = InferenceServiceStub(self.channel)
        self.run(self.gateway.start())
        if start:
            self.enlist(*workers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()
        self.openai.close()
        self.http.close()
        self.run(self.gateway.stop())
        for worker in self.workers:
            self.run(worker.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(2 * PATIENCE_S)

    def make_gateway(self, model, port=0, grpc_port=0):
        settings = GatewaySettings(
            str(model), None, MODEL, port=port, grpc_port=grpc_port, **self._settings
        )
        return self.run(Gateway.open(settings))

    def enlist(self, *workers):
        self.run(self.gateway.pool.update({worker.id: worker.address for worker in workers}))
        self.run(self.gateway.pool.wait_until_all_answer())

    def wait_until_heard(self):
        """Until the gateway's view of each worker is one that was given after this call."""
        links = self.run(self.gateway.pool.describe())
        for link in links:
            self._loop.call_soon_threadsafe(link.doubt)
        self.run(asyncio.sleep(0))
        eventually(lambda: not any(link.is_doubted for link in links))

    def complete(self, **fields):
        return self.http.post("/v1/completions", json={"prompt": [5, 6, 7], **fields})

    def stream(self, **fields):
        body = {"prompt": [5, 6, 7], "stream": True, **fields}
        return self.http.stream("POST", "/v1/completions", json=body)

    def send_raw(self, body, content_length=None):
        """A socket that has sent a completion request."""
        connection = socket.create_connection(("127.0.0.1", self.gateway.port), PATIENCE_S)
        head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
        head += f"Content-Length: {content_length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def queued(self):
        return self.http.get("/v1/workers").json()["queued"]

    def wait_until_idle(self):
        eventually(lambda: all(worker.is_idle for worker in self.workers))
