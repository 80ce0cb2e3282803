"""What each feature costs besides the model, through REST and gRPC, as a Markdown table.

python -m benchmarks.features [PART OF A ROW'S NAME ...] [--seed N]

A real server runs a model that is too small to matter, with Granite's tokenizer and template. Every
request is new, unless its row says otherwise. Linux only.
"""

import argparse
import json
import random
import shutil
import statistics
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import ParseDict

from benchmarks.workloads import random_words
from tests.support.server import GRANITE, Server, serve
from twinserve.v1 import inference_pb2 as pb
from twinserve_common.model_files import fetch_metadata

Json = dict[str, Any]
VOCAB = 49155
_UNUSED_SIZES = (
    "num_attention_heads kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim "
    "num_experts num_experts_per_token moe_intermediate_size"
)
# Its one layer is linear attention, so it has no cost that grows faster than the tokens.
MODEL = {
    "model_type": "kimi_linear",
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 17,
    "layer_types": ["linear_attention"],
    "linear_head_dim": 16,
    "linear_num_heads": 1,
} | dict.fromkeys(_UNUSED_SIZES.split(), 16)
ROUTES = {
    "Tokenize": "/tokenize",
    "Detokenize": "/detokenize",
    "Generate": "/v1/completions",
    "Chat": "/v1/chat/completions",
}
_GREEDY = {"temperature": 0, "ignore_eos": True}
_FIRST_GRAMMAR = {"messages": [{"role": "user", "content": "Hello"}], "regex": "Hi"}
# A case is repeated until it has taken this long.
_SAMPLE_S = 0.1
_PROBE_PERIOD_S = 0.002


class Case(NamedTuple):
    name: str
    sizes: tuple[int, int]
    # From a size, to the gRPC method and the REST body.
    request: Callable[[int], tuple[str, Json]]


def cases(rng: random.Random) -> Iterator[Case]:
    def words(count: int) -> str:
        return random_words(rng, count)

    def characters(first: int, count: int) -> str:
        return "".join(map(chr, rng.choices(range(first, first + 768), k=count)))

    def ids(count: int) -> list[int]:
        return rng.choices(range(100, 49000), k=count)

    def names(count: int) -> list[str]:
        return ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(count)]

    def schema(keys: list[str]) -> Json:
        properties = {key: {"type": ("string", "integer")[n % 2]} for n, key in enumerate(keys)}
        return {"type": "object", "properties": properties, "required": keys}

    def tools(count: int) -> list[Json]:
        functions = ({"name": name, "parameters": schema(names(4))} for name in names(count))
        return [{"function": each | {"description": words(20)}} for each in functions]

    def turns(count: int) -> list[Json]:
        roles = "user", "assistant"
        return [{"role": roles[n % 2], "content": words(30)} for n in reversed(range(count))]

    def complete(prompt: object, max_tokens: int = 1, **more: object) -> tuple[str, Json]:
        return "Generate", _GREEDY | {"prompt": prompt, "max_tokens": max_tokens, **more}

    def chat(max_tokens: int = 16, **more: object) -> tuple[str, Json]:
        return "Chat", _GREEDY | {"messages": turns(1), "max_tokens": max_tokens, **more}

    def constrained(**constraint: object) -> tuple[str, Json]:
        return chat(structured_outputs=constraint, ignore_eos=False)

    prompt, reply, keys = (16, 100_000), (16, 4096), names(500)
    yield from map(Case._make, [
        ("Tokenize, tokens", prompt, lambda n: ("Tokenize", {"prompt": words(n)})),
        ("Detokenize, tokens", prompt, lambda n: ("Detokenize", {"tokens": ids(n)})),
        ("Prompt of ids, tokens", prompt, lambda n: complete(ids(n))),
        ("Prompt of English, tokens", prompt, lambda n: complete(words(n))),
        ("Prompt of CJK, characters", (16, 40_000), lambda n: complete(characters(0x4E00, n))),
        ("Prompt of emoji, characters", (16, 30_000), lambda n: complete(characters(0x1F300, n))),
        ("Conversation, messages", (1, 1000), lambda n: chat(1, messages=turns(n))),
        ("Completion, tokens", (16, 256), lambda n: complete(words(8), n)),
        ("Completion streamed, tokens", (16, 256), lambda n: complete(words(8), n, stream=True)),
        ("Chat, tokens", (16, 256), chat),
        ("Chat streamed, tokens", (256, 8192), lambda n: chat(n, stream=True)),
        ("Chat, `n`", (2, 128), lambda n: chat(n=n)),
        ("Batch, prompts", (2, 512), lambda n: complete([words(16) for _ in range(n)])),
        ("`echo` with 20 logprobs, tokens", reply, lambda n: complete(
            words(n), 0, echo=True, logprobs=20)),
        ("Chat with 20 logprobs, tokens", (16, 256), lambda n: chat(
            n, logprobs=True, top_logprobs=20)),
        ("128 tokens, stop strings", (1, 64), lambda n: chat(128, stop=names(n))),
        ("128 tokens, `logit_bias` entries", (1, 1024), lambda n: chat(
            128, logit_bias=dict.fromkeys(map(str, ids(n)), 1))),
        ("128 tokens with penalties, prompt tokens", prompt, lambda n: complete(
            ids(n), 128, repetition_penalty=1.1, frequency_penalty=0.5)),
        ("Tools", (1, 100), lambda n: chat(tools=tools(n))),
        ("Tools with `required`", (1, 100), lambda n: chat(
            tools=tools(n), tool_choice="required", ignore_eos=False)),
        ("New schema, properties", (2, 500), lambda n: constrained(json=schema(names(n)))),
        ("Repeated schema, properties", (2, 500), lambda n: constrained(json=schema(keys[:n]))),
        ("Regex, parts", (1, 200), lambda n: constrained(regex=r"\d{1,4}-\w+ ".join(names(n + 1)))),
        ("Choice, strings", (2, 5000), lambda n: constrained(choice=names(n))),
    ])  # fmt: skip


class Rest:
    """Like `Grpc`, it writes requests before the clock starts, and does not parse replies."""

    def __init__(self, server: Server) -> None:
        self.connection = HTTPConnection(server.url.removeprefix("http://"))

    def write(self, method: str, body: Json) -> bytes:
        return json.dumps(body, ensure_ascii=False).encode()

    def call(self, method: str, request: bytes) -> None:
        self.connection.request("POST", ROUTES[method], request)
        reply = (response := self.connection.getresponse()).read()
        assert response.status == 200 and b'data: {"error"' not in reply[-1000:], reply[-1000:]


class Grpc:
    def __init__(self, server: Server) -> None:
        self.connection = grpc.insecure_channel(server.grpc_address)

    def write(self, method: str, body: Json) -> bytes:
        """The same request, as inference.proto has it."""
        message = getattr(pb, f"{method}Request")()
        fields = {name: value for name, value in body.items() if name != "stream"}
        if "tokens" in fields:
            fields["token_ids"] = fields.pop("tokens")
        if isinstance(fields.get("prompt"), list):
            if isinstance((prompt := fields.pop("prompt"))[0], int):
                fields["prompt_token_ids"] = prompt
            else:
                fields["batch"] = [{"text": text} for text in prompt]
        if "logprobs" in fields:
            fields.setdefault("top_logprobs", fields.pop("logprobs"))
        if "tool_choice" in fields:
            fields["tool_choice"] = f"TOOL_CHOICE_{fields['tool_choice'].upper()}"
        if "tools" in fields:
            functions = [tool["function"] for tool in fields["tools"]]
            fields["tools"] = [f | {"parameters": json.dumps(f["parameters"])} for f in functions]
        if schema := fields.get("structured_outputs", {}).get("json"):
            fields["structured_outputs"] = {"json": json.dumps(schema)}
        for name in fields.keys() - message.DESCRIPTOR.fields_by_name.keys():
            fields.setdefault("options", {})[name] = fields.pop(name)
        return ParseDict(fields, message).SerializeToString()

    def call(self, method: str, request: bytes) -> None:
        path = f"/twinserve.v1.InferenceService/{method}"
        for _ in self.connection.unary_stream(path)(request):
            pass


def cpu_seconds(pid: int) -> float:
    """Python lacks clock_getcpuclockid, and /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def longest_stall(server: Server, work: Callable[[], None]) -> float:
    """Seconds that another client waits for the gateway, at worst."""
    waits = [0.0]
    with closing(Rest(server).connection) as probe, ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not working.done():
            start = time.perf_counter()
            probe.request("GET", "/health/live")
            probe.getresponse().read()
            waits.append(time.perf_counter() - start)
            time.sleep(_PROBE_PERIOD_S)
        working.result()
    return max(waits)


def measure(server: Server, front: Rest | Grpc, case: Case, size: int) -> str:
    """Median wall time, then the CPU time of the gateway and of the worker."""
    pids = server.process.pid, server.workers()[0]["pid"]
    samples: list[list[float]] = []
    while sum(wall for wall, *_ in samples) < _SAMPLE_S:
        method, body = case.request(size)
        request = front.write(method, body)
        before = time.perf_counter(), *map(cpu_seconds, pids)
        front.call(method, request)
        after = time.perf_counter(), *map(cpu_seconds, pids)
        samples.append([end - start for start, end in zip(before, after, strict=True)])
    wall, gateway, worker = map(statistics.median, zip(*samples, strict=True))
    return f"{milliseconds(wall)} ({milliseconds(gateway)} + {milliseconds(worker)})"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.01)}f}"


def print_table(server: Server, chosen: list[Case]) -> None:
    fronts = rest, _ = Rest(server), Grpc(server)
    start = time.perf_counter()
    rest.call("Chat", rest.write("Chat", _FIRST_GRAMMAR))
    print(f"The server's first grammar took {milliseconds(time.perf_counter() - start)} ms.\n")
    print("| Request | Small | REST | gRPC | Large | REST | gRPC | Stall |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in chosen:
        cells = [case.name]
        for size in case.sizes:
            # This run also warms up whatever the case is the first to use.
            method, body = case.request(size)
            stall = longest_stall(server, partial(rest.call, method, rest.write(method, body)))
            cells += [f"{size:,}", *(measure(server, front, case, size) for front in fronts)]
        print("|", " | ".join([*cells, milliseconds(stall)]), "|", flush=True)
    for front in fronts:
        front.connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="run only the rows that have one")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    everything = cases(random.Random(arguments.seed))
    chosen = [case for case in everything if any(part in case.name for part in arguments.names)]
    with tempfile.TemporaryDirectory() as folder:
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(fetch_metadata(GRANITE, None) / name, folder)
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        flags = "--load-format", "dummy", "--cpu-threads", 1, "--log-level", "warning"
        with serve(folder, *flags) as server:
            print_table(server, chosen)


if __name__ == "__main__":
    main()
