"""The second half of a run: from a stage to the destination."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from tapwell.core.errors import DestinationError, SourceError, propose
from tapwell.core.places import spell
from tapwell.destinations.adapter import Session, arrays_of
from tapwell.destinations.load import Load, commit
from tapwell.destinations.state import TableState, read_state
from tapwell.records.columns import Column, settle_columns
from tapwell.runs.plan import TablePlan
from tapwell.runs.reading import standing_rows
from tapwell.runs.receipt import Receipt
from tapwell.runs.stage import Stage
from tapwell.runs.staged_rows import StagedRows
from tapwell.sources.paging.progress import ReadAgain


class Unloadable(SourceError):
    """The staged rows must not be stored, now or by a later run."""


def settle(
    session: Session, plan: TablePlan, state: TableState, stage: Stage, between_batches: Callable[[], None]
) -> tuple[list[Column], list[Column], StagedRows]:
    """The table's columns after this run, those of its key, and the rows."""

    def stored_values(column: Column) -> Iterable[pa.Array]:
        return arrays_of(session, plan.name, column) if plan.mode != "replace" and column.name in existing else ()

    existing = session.column_names(plan.name) or []
    columns = settle_columns(
        stage.shape,
        state.columns,
        other_names=[name.lower() for name in existing],
        staged_values=stage.values,
        stored_values=stored_values,
    )
    by_keys = {column.keys: column for column in columns}
    key = []
    for path in plan.key if stage.count or stage.rejected_count else ():
        keys = stage.shape.locate(path)
        if keys is None or keys not in by_keys:
            mend = propose(path.text, [spell(keys) for keys in by_keys])
            raise Unloadable("key-not-found", f"No record has a value at the key `{path.text}`.", mend)
        key.append(by_keys[keys])
    return columns, key, StagedRows(stage, key, between_batches)


def commit_stage(
    session: Session,
    plan: TablePlan,
    state: TableState,
    stage: Stage,
    receipt: Receipt,
    *,
    is_second_read: bool,
    between_batches: Callable[[], None],
) -> None:
    if read_state(session, plan.name).generation != state.generation:
        cause = f"{plan.name} was changed by something else while this run was reading."
        raise DestinationError("table-changed", cause, "Run again. Two projects should not fill one table.")
    columns, key, rows = settle(session, plan, state, stage, between_batches)
    _refuse_overlapping_pages(plan, stage, rows, columns, is_second_read=is_second_read)
    _refuse_emptying(session, plan, state, stage)
    after = TableState(generation=receipt.id, shape=stage.shape, columns=columns)
    load = Load(plan.name, plan.mode, key, state, after, rows.count, rows.reader, stage.rejected())
    receipt.schema_changes = commit(session, load) + [
        f"{spell(keys)} has data for keys, so it is one JSON column"
        for keys, field in stage.shape.walk()
        if field.sealed and not any(old.sealed for old_keys, old in state.shape.walk() if old_keys == keys)
    ]
    count_rows(receipt, stage, rows)


def count_rows(receipt: Receipt, stage: Stage, rows: StagedRows) -> None:
    receipt.rows, receipt.duplicates = rows.count, rows.duplicates
    receipt.rejected, receipt.repaired = stage.rejected_count, dict(stage.repairs)


def _refuse_overlapping_pages(
    plan: TablePlan, stage: Stage, rows: StagedRows, columns: list[Column], *, is_second_read: bool
) -> None:
    """An unstable order gives the right number of rows, but some of them twice and others never."""
    owed = standing_rows(plan, stage) - stage.rejected_count
    # Rows that share a key and still differ on a second read are the API's own versions of one record.
    if rows.count >= owed or (is_second_read and rows.count_different(columns) >= owed):
        return
    raise ReadAgain(
        "rows-missing",
        f"The API reports {owed + stage.rejected_count:,} rows, but its pages overlap and hold only {rows.count:,} "
        "different keys. Nothing was stored.",
        "Ask it in `params` to sort by a unique field. If it repeats rows, add `total_is: estimate` to `paging`.",
    )


def _refuse_emptying(session: Session, plan: TablePlan, state: TableState, stage: Stage) -> None:
    if stage.count or plan.mode != "replace" or not state.columns:
        return
    if (plan.allow_empty and not stage.rejected_count) or not session.execute(f"SELECT 1 FROM {plan.name.sql} LIMIT 1"):
        return
    if rejected := next(stage.rejected(), None):
        cause = f"No row could be loaded, so {plan.name} was kept as it is. The first: {rejected[0].reason}"
        raise Unloadable("empty-result", cause, "Check the definition against `tapwell preview`.")
    cause = f"The API gave no rows, but {plan.name} has some. It was kept as it is."
    raise Unloadable("empty-result", cause, "If the table may really become empty, add `allow_empty: true`.")
