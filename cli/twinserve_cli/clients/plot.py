"""Draws a load test: where each request's time went, and how each latency is spread."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from twinserve_cli.clients.bench import LATENCIES, Measurement

_SPREADS = ["ttft", "tpot", "itl"]


def save_plot(measurement: Measurement, title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplot_mosaic([["timeline"] * len(_SPREADS), _SPREADS])  # type: ignore[list-item]

    origin = measurement.started_at
    sent, first, last = zip(
        *sorted(
            (each.sent_at - origin, each.chunk_times[0] - origin, each.chunk_times[-1] - origin)
            for each in measurement.completed
        ),
        strict=True,
    )
    timeline, rows = axes["timeline"], range(1, len(sent) + 1)
    for label, starts, ends, color in (
        ("waiting for the first token", sent, first, "tab:orange"),
        ("streaming", first, last, "tab:blue"),
    ):
        widths = [end - start for start, end in zip(starts, ends, strict=True)]
        timeline.barh(rows, widths, left=starts, color=color, label=label)
    timeline.set(xlabel="seconds", ylabel="request")
    timeline.yaxis.set_major_locator(MaxNLocator(integer=True))
    timeline.legend(loc="upper left")

    latencies = measurement.latencies_ms()
    for name in _SPREADS:
        if name in latencies:
            axes[name].ecdf(latencies[name])
        axes[name].set(title=LATENCIES[name], xlabel="ms", xlim=(0, None))
        axes[name].yaxis.set_major_formatter(PercentFormatter(1))
        axes[name].grid(alpha=0.3)
    figure.savefig(path)
