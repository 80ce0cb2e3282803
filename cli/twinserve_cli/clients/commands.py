"""`twinserve chat`, `bench` and `eval`. Each imports what it needs only when it runs."""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from twinserve_cli.clients.errors import ClientError, needing_extra

if TYPE_CHECKING:
    from twinserve_cli.clients.connection import Client

_PANEL = "Clients of a running server"
_LOCAL_URL = "http://127.0.0.1:8000"
_CONCURRENCY = 8

app = typer.Typer()
evaluations = typer.Typer(help="Score a served model on a benchmark.", no_args_is_help=True)
app.add_typer(evaluations, name="eval", rich_help_panel=_PANEL)

Url = Annotated[str, Option(envvar="TWINSERVE_URL", help="The server.")]
ApiKey = Annotated[str | None, Option(envvar="TWINSERVE_API_KEY", help="The server's key, if any.")]
Model = Annotated[str | None, Option(help="By default, the first that the server lists.")]


@app.command(rich_help_panel=_PANEL)
def chat(
    message: Annotated[str | None, Argument(help="Ask just this, and exit.")] = None,
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    model: Model = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="By default, the model's.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
) -> None:
    """Talk to a served model."""
    from twinserve_cli.clients.chat import Chat

    sampling = {"temperature": temperature, "max_tokens": max_tokens}
    with _reporting_errors(), _connected(url, api_key, model) as (runner, client):
        conversation = Chat(client, system, {k: v for k, v in sampling.items() if v is not None})
        if message is None:
            conversation.converse(runner)
        else:
            runner.run(conversation.ask(message))


@app.command(rich_help_panel=_PANEL)
def bench(
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    model: Model = None,
    requests: Annotated[int, Option(min=1, help="How many to send.")] = 32,
    input_tokens: Annotated[int, Option(min=1, help="In each random prompt.")] = 128,
    output_tokens: Annotated[int, Option(min=1, help="In each reply.")] = 64,
    concurrency: Annotated[
        int | None, Option(min=1, help="Requests kept in flight.", show_default=str(_CONCURRENCY))
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.001, help="Instead, send this many a second, at random times.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="By default a new one, so that no prompt is in a prefix cache.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the run in a .png, .svg or .pdf.")] = None,
    output: Annotated[Path | None, Option(help="Write the figures to this JSON file.")] = None,
) -> None:
    """Measure a server's latency and throughput under load."""
    from twinserve_cli.clients.bench import Load, measure, print_summary

    with _reporting_errors():
        if rate and concurrency:
            raise ClientError("give --rate or --concurrency, but not both")
        if plot:
            if plot.suffix not in (".png", ".svg", ".pdf"):
                raise ClientError(f"--plot {plot} must end in .png, .svg or .pdf")
            with needing_extra("--plot"):
                from twinserve_cli.clients.plot import save_plot
        for path in filter(None, (plot, output)):
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ClientError(f"cannot write to {path}")
        in_flight = requests if rate else concurrency or _CONCURRENCY
        seed = secrets.randbits(32) if seed is None else seed
        load = Load(requests, input_tokens, output_tokens, in_flight, rate, seed)
        with _connected(url, api_key, model) as (runner, client):
            measurement = runner.run(measure(client, load))

        summary = measurement.summary()
        print_summary(summary)
        if output:
            report = {"model": client.model, "load": asdict(load)} | summary
            output.write_text(json.dumps(report, indent=2) + "\n")
        if plot:
            pace = f"{rate:g} a second" if rate else f"{in_flight} at a time"
            title = f"{client.model}: {input_tokens} tokens in, {output_tokens} out, {pace}"
            save_plot(measurement, title, plot)
        if errors := measurement.errors:
            raise ClientError(f"{len(errors)} of the requests failed, the first with: {errors[0]}")


@evaluations.command()
def gsm8k(
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    model: Model = None,
    data: Annotated[
        Path | None, Option(help="Problems as JSON Lines or Parquet. By default, the hub's.")
    ] = None,
    shots: Annotated[int, Option(min=0, help="Worked examples before each question.")] = 5,
    shots_data: Annotated[
        Path | None,
        Option(help="Their file. By default the end of --data, or the hub's training split."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only the first questions.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 256,
    concurrency: Annotated[int, Option(min=1, help="Requests kept in flight.")] = 16,
    output: Annotated[Path | None, Option(help="Write each answer to this JSONL file.")] = None,
) -> None:
    """Score few-shot answers to grade-school maths problems."""
    from twinserve_cli.clients.gsm8k import evaluate
    from twinserve_cli.clients.gsm8k_data import choose_problems

    with _reporting_errors(), _connected(url, api_key, model) as (runner, client):
        examples, problems = choose_problems(data, shots_data, shots, limit)
        inputs = filter(None, (data, shots_data))
        if output and output.exists() and any(map(output.samefile, inputs)):
            raise ClientError(f"--output would overwrite the problems in {output}")
        with open(output or os.devnull, "w") as record:
            limits = {"max_tokens": max_tokens, "concurrency": concurrency}
            runner.run(evaluate(client, examples, problems, record=record, **limits))


@contextmanager
def _connected(
    url: str, api_key: str | None, model: str | None
) -> Iterator[tuple[asyncio.Runner, "Client"]]:
    """The client works only on the runner's loop. Ctrl-C cancels whatever that is running."""
    from twinserve_cli.clients.connection import connect

    # A server's TWINSERVE_API_KEY may list several keys.
    key = next(iter((api_key or "").split()), None)
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            yield runner, runner.run(stack.enter_async_context(connect(url, key, model)))
        finally:
            runner.run(stack.aclose())


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (ClientError, OSError) as error:
        sys.exit(f"error: {error}")
