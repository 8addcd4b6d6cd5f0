"""One commit: the schema change, the rows, the rejected rows and the state, in one transaction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa

from tapwell.core.errors import DestinationError
from tapwell.destinations.adapter import Session, TableName, quote
from tapwell.destinations.state import REJECTED, TableState, write_state
from tapwell.records.columns import TEXT, Column
from tapwell.records.names import PLACEHOLDER
from tapwell.records.shaper import Rejection

Mode = Literal["replace", "append", "merge"]
# DuckDB takes no table without columns, and a query on an empty result should still work.
_NO_COLUMNS = [Column((PLACEHOLDER,), PLACEHOLDER, TEXT)]


@dataclass(frozen=True)
class Load:
    table: TableName
    mode: Mode
    key: Sequence[Column]
    before: TableState
    after: TableState
    count: int
    # Reads the staged rows, in these columns, afresh at each call.
    rows: Callable[[Sequence[Column]], pa.RecordBatchReader]
    rejected: Iterable[list[Rejection]]


def commit(session: Session, load: Load) -> list[str]:
    """Returns the schema changes, in words."""
    table = load.table
    existing = session.column_names(table)
    changes = _create(session, load) if existing is None else _alter(session, load, existing)
    if existing is not None and load.mode == "replace":
        session.execute(f"DELETE FROM {table.sql}")
    if load.count and existing is not None and load.mode == "merge":
        session.delete_matching(table, load.rows(load.key))
    if load.count:
        session.insert(table, load.rows(load.after.columns or _NO_COLUMNS), load.count)
    write_state(session, table, load.after)
    _set_aside(session, load)
    return changes


def _create(session: Session, load: Load) -> list[str]:
    columns = load.after.columns
    spelled = ", ".join(f"{quote(column.name)} {session.spell(column.type)}" for column in columns or _NO_COLUMNS)
    session.execute(
        f"CREATE SCHEMA IF NOT EXISTS {quote(load.table.schema)}; CREATE TABLE {load.table.sql} ({spelled})"
    )
    return [f"created with {len(columns)} column{'' if len(columns) == 1 else 's'}"]


def _alter(session: Session, load: Load, existing: list[str]) -> list[str]:
    table, before, changes = load.table, {column.name: column for column in load.before.columns}, []
    for column in load.after.columns:
        old = before.get(column.name)
        if column.name not in existing:
            session.execute(f"ALTER TABLE {table.sql} ADD {quote(column.name)} {session.spell(column.type)}")
            changes.append(f"added {column.name} ({column.type})")
        elif old and old.type != column.type:
            _refuse_respelled_key(load, old, column)
            session.widen(table, old, column.type, keep_values=load.mode != "replace")
            changes.append(f"widened {column.name} from {old.type} to {column.type}")
    if PLACEHOLDER in existing and load.after.columns:
        session.execute(f"ALTER TABLE {table.sql} DROP {PLACEHOLDER}")
    return changes


def _refuse_respelled_key(load: Load, old: Column, new: Column) -> None:
    if load.mode == "merge" and new in load.key and old.type.name in ("instant", "local_time"):
        raise DestinationError(
            "key-changed-type",
            f"The key column {new.name} held times and now gets other text. Stored rows might no longer match.",
            "Run once with `mode: replace`, which stores the keys as the API spells them.",
        )


def _set_aside(session: Session, load: Load) -> None:
    if load.mode == "replace":  # This run read those rows again.
        session.execute(f"DELETE FROM {REJECTED.sql} WHERE table_name = ?", [str(load.table)])
    now = datetime.now(UTC)
    for rejected in filter(None, load.rejected):
        shared = {"table_name": str(load.table), "run_id": load.after.generation, "rejected_at": now}
        rows = pa.Table.from_pylist([shared | {"reason": row.reason, "raw": row.raw} for row in rejected])
        session.insert(REJECTED, rows.to_reader(), len(rows))
