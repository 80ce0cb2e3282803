"""Measure a running server, and any peers, which take turns at each workload."""

import argparse
import asyncio
import json
import math
import random
import statistics
import sys
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS, Workload, warm_up
from twinserve_cli.clients.connection import Client, connect
from twinserve_cli.clients.errors import ClientError


@dataclass(frozen=True)
class Result:
    """`runs` and `medians` have one entry per server: ours, then the peers."""

    runs: list[list[float]]
    medians: list[float]
    ratio_to_best_peer: float | None


async def run_workload(
    workload: Workload, clients: list[Client], num_repeats: int, seed: int
) -> Result:
    runs: list[list[float]] = [[] for _ in clients]
    for repeat in range(num_repeats):
        # Taking turns spreads any drift in the machine's speed over all the servers.
        for client, figures in zip(clients, runs, strict=True):
            rng = random.Random(f"{seed}/{workload.name}/{repeat}")
            figures.append(await workload.measure(client, rng))
            log(f"{workload.name} {repeat + 1}/{num_repeats} {client.url}: {figures[-1]:.2f}")

    ours, *peers = medians = [statistics.median(figures) for figures in runs]
    ratio = None
    if peers:
        ratio = min(peers) / ours if workload.lower_is_better else ours / max(peers)
    return Result(runs, medians, ratio)


async def run_benchmark(
    urls: list[str], workloads: list[Workload], num_repeats: int, seed: int
) -> dict[Workload, Result]:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url)) for url in urls]
        for client in clients:
            log(f"warming up {client.url} ({client.model})")
            await warm_up(client, random.Random(f"{seed}/warm-up"))
        return {
            workload: await run_workload(workload, clients, num_repeats, seed)
            for workload in workloads
        }


def format_table(names: list[str], results: dict[Workload, Result]) -> str:
    header = ["Workload", "Figure", *names]
    if len(names) > 1:
        header.append("vs best peer (>1 is ahead)")
    rows = [header]
    for workload, result in results.items():
        row = [f"{workload.name}: {workload.description}", workload.unit]
        decimals = 3 if workload.lower_is_better else 1
        row += [f"{median:.{decimals}f}" for median in result.medians]
        if result.ratio_to_best_peer is not None:
            row.append(f"{result.ratio_to_best_peer:.2f}x")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def save_plot(names: list[str], results: dict[Workload, Result], path: Path) -> None:
    figure = Figure(figsize=(10, 1.9 * math.ceil(len(results) / 3)), layout="constrained")
    for place, (workload, result) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(math.ceil(len(results) / 3), 3, place)
        colors = ["tab:blue"] + ["darkgray"] * (len(names) - 1)
        axes.bar_label(axes.barh(names, result.medians, color=colors), fmt="%.3g", padding=3)
        better = "less" if workload.lower_is_better else "more"
        axes.set(title=workload.name, xlabel=f"{workload.unit} ({better} is better)", xticks=[])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


def log(message: str) -> None:
    print(message, file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", metavar="URL", help="our server, such as http://127.0.0.1:8000")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="a server to compare; repeatable",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[workload.name for workload in WORKLOADS],
        help="run only this workload; repeatable",
    )
    parser.add_argument(
        "--repeat", type=int, default=1, metavar="N", help="report the median of N runs"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run to FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the medians in FILE")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(2**32),
        help="seed of the prompts; new each time by default, because a server that has already "
        "seen a seed can answer from its prefix cache",
    )
    arguments = parser.parse_args()
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peers = [peer.rpartition("=") for peer in arguments.peer]
    urls = [arguments.url, *(url for _, _, url in peers)]
    names = ["Twinserve", *(name or url for name, _, url in peers)]
    workloads = [w for w in WORKLOADS if arguments.only is None or w.name in arguments.only]
    log(f"seed {arguments.seed}")
    try:
        results = asyncio.run(run_benchmark(urls, workloads, arguments.repeat, arguments.seed))
    except ClientError as error:
        sys.exit(f"benchmark failed: {error}")

    print(format_table(names, results))
    if arguments.plot:
        save_plot(names, results, arguments.plot)
    if arguments.json:
        report = {
            "seed": arguments.seed,
            "servers": urls,
            "workloads": {
                workload.name: {"unit": workload.unit, **asdict(result)}
                for workload, result in results.items()
            },
        }
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
