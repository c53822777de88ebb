"""Messages, tables and progress bars. Users' text is never interpreted as markup or as an escape code."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def escape_unprintable(text: object) -> str:
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text)
    )


def print_stderr(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """The first `text_column_count` columns are left-aligned text, and the others right-aligned numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(name, justify="left" if index < text_column_count else "right", overflow="fold")
        for index, name in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def show_progress(quiet: bool) -> Iterator[Callable[[float, str], None]]:
    """Yield a callback that takes the completed fraction and a label. The bar shows only on a terminal."""
    if quiet or not sys.stderr.isatty():
        yield lambda fraction, label: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        "left",
    )
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=1)
        yield lambda fraction, label: bar.update(task, completed=fraction, description=label)
