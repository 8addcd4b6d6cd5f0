"""A real run of a table's first page, with nothing saved."""

import asyncio
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from tapwell.destinations.state import TableState
from tapwell.records.shaper import Rejection, Reshaped
from tapwell.runs.committing import count_rows, settle
from tapwell.runs.plan import TablePlan
from tapwell.runs.reading import read_into
from tapwell.runs.receipt import Receipt, Reporter, Watcher
from tapwell.runs.stage import Stage, World
from tapwell.runs.table_run import named_errors, stored_state
from tapwell.sources.client import Client


@dataclass(frozen=True)
class Preview:
    rows: pa.Table
    types: dict[str, str]
    rejected: list[Rejection]


async def preview_table(plan: TablePlan, client: Client, receipt: Receipt, watcher: Watcher | None) -> Preview:
    with named_errors(plan), tempfile.TemporaryDirectory(prefix="tapwell-") as folder:
        state = await asyncio.to_thread(stored_state, plan.destination, plan.name)
        now, mask = datetime.now(UTC), plan.connection.mask
        stage = Stage(Path(folder, "stage"), mask, World("", None, now.date()), now, state.shape.copy())
        while True:
            stage.begin(stage.shape)
            try:
                await read_into(stage, plan, state, client, Reporter(receipt, mask, watcher), first_page_only=True)
            except Reshaped:
                continue
            return await asyncio.to_thread(_show, plan, state, stage, receipt)


def _show(plan: TablePlan, state: TableState, stage: Stage, receipt: Receipt) -> Preview:
    with plan.destination.session(writing=False) as session:
        columns, _, rows = settle(session, plan, state, stage, lambda: None)
    count_rows(receipt, stage, rows)
    receipt.stopped_because = receipt.stopped_because or "only the first page was asked for"
    receipt.succeed()
    types = {column.name: str(column.type) for column in columns}
    return Preview(rows.reader(columns).read_all(), types, [row for rows in stage.rejected() for row in rows])
