"""Progress on stderr and results on stdout, so that a pipe gets only the results."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table


def progress_bar() -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column names each row, and the others are figures."""
    figures = (Column(name, justify="right") for name in header[1:])
    table = Table(header[0], *figures, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table, "")
