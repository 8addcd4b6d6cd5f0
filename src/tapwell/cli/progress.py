"""Live progress on stderr: redrawn in a terminal, and a line now and then in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tapwell.cli.reports import tell, tell_messages
from tapwell.cli.text import counted, printable
from tapwell.runs.receipt import Receipt, Watcher

_LOG_EVERY_SECONDS = 10


def _so_far(receipt: Receipt) -> str:
    rows = f"{receipt.rows:,} of {receipt.total:,} rows" if receipt.total else counted(receipt.rows, "row")
    return f"{rows}, {counted(receipt.requests, 'request')}{', storing' if receipt.stopped_because else ''}"


@contextmanager
def live_progress() -> Iterator[Watcher]:
    if not sys.stderr.isatty():
        yield _logging_watcher()
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

    texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[so_far]}")]
    columns = SpinnerColumn(), texts[0], BarColumn(20), texts[1], TimeElapsedColumn()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:

        def watch(receipt: Receipt, message: str | None) -> None:
            if message:
                progress.console.print(printable(f"{receipt.table}: {message}"), markup=False, highlight=False)
            if receipt.id not in tasks:
                tasks[receipt.id] = progress.add_task(receipt.table, total=None, so_far="")
            shown = {"completed": receipt.rows, "total": receipt.total, "visible": receipt.status == "running"}
            progress.update(tasks[receipt.id], so_far=_so_far(receipt), **shown)  # type: ignore[arg-type]

        yield watch


def _logging_watcher() -> Watcher:
    logged_at: dict[str, float] = {}

    def watch(receipt: Receipt, message: str | None) -> None:
        tell_messages(receipt, message)
        if receipt.status == "running" and receipt.seconds >= logged_at.get(receipt.id, 0) + _LOG_EVERY_SECONDS:
            logged_at[receipt.id] = receipt.seconds
            tell(f"{receipt.table}: {_so_far(receipt)}")

    return watch
