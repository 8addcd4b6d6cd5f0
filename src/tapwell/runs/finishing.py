"""What needs the whole run's rows, or the stored ones: patches, versions, tombstones, SQL columns and `where`.

It is done in a scratch database, so that every destination gets plain, whole rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import duckdb
import pyarrow as pa

from tapwell.destinations.adapter import quote
from tapwell.destinations.duck import DuckSession, first_lines
from tapwell.records.columns import TEXT, Column, ColumnType
from tapwell.records.declared import exact_type
from tapwell.records.recipe import DELETED
from tapwell.records.shape import own, presence
from tapwell.runs.plan import DELETED_AT, SqlColumn, TablePlan
from tapwell.runs.stage import Unloadable
from tapwell.runs.staged_rows import NUMBER, StagedRows

_BOOLEAN, _INSTANT = ColumnType("boolean"), ColumnType("instant")
DELETED_AT_COLUMN = Column(DELETED_AT, "_deleted_at", _INSTANT)
_NUMBER, _RANK, _KEPT = quote(NUMBER), quote("\1rank"), quote("\1kept")
_TYPES = {
    "BOOLEAN": "boolean",
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"), "integer"),
    **dict.fromkeys(("UBIGINT", "HUGEINT"), "decimal"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "float"),
    "DATE": "date",
    "TIMESTAMP": "local_time",
    "TIMESTAMP WITH TIME ZONE": "instant",
    "JSON": "json",
    '"NULL"': "unknown",
}


def needs_finishing(plan: TablePlan) -> bool:
    shaping = plan.shaping
    return bool(shaping.sql_columns or shaping.where or needs_stored_rows(plan))


def needs_stored_rows(plan: TablePlan) -> bool:
    return bool(plan.mode == "patch" or plan.shaping.version or plan.shaping.recipe.deleted_when)


class FinishedRows:
    def __init__(
        self,
        scratch: DuckSession,
        plan: TablePlan,
        staged: StagedRows,
        columns: Sequence[Column],
        key: Sequence[Column],
        version: Column | None,
        stored: pa.RecordBatchReader | None,
        now: datetime,
    ) -> None:
        """`stored` holds the table's rows that have one of the staged keys."""
        self._scratch, self._plan, self._key = scratch, plan, key
        self._deleted = next((quote(column.name) for column in columns if column.keys == DELETED), "false")
        self._marks = bool(plan.shaping.recipe.deleted_when) and plan.shaping.on_delete == "mark"
        self.added = [DELETED_AT_COLUMN] if self._marks else []
        self._gather(staged, columns, stored)
        rows = self._folded(columns, version) if key else "FROM gathered"
        if self._marks:
            deleted_at = f"CASE WHEN {self._deleted} THEN coalesce(_deleted_at, TIMESTAMPTZ '{now}') END"
            rows = f"SELECT * REPLACE ({deleted_at} AS _deleted_at) FROM ({rows})"
        # A column that has held only nulls is stored as text, but must do for any expression.
        nulls = ", ".join(f"NULL AS {quote(column.name)}" for column in columns if column.type.name == "unknown")
        rows = f"SELECT * REPLACE ({nulls}) FROM ({rows})" if nulls else rows
        for column in plan.shaping.sql_columns:
            rows = self._with_column(rows, column)
        where = f"({plan.shaping.where or 'true'}\n) IS TRUE"
        kept = where if self._marks else f"{where} AND {self._deleted} IS NOT TRUE"
        with _explaining("`where` or an `sql` column"):
            scratch.execute(f"CREATE TABLE finished AS SELECT *, {kept} AS {_KEPT} FROM ({rows}) ORDER BY {_NUMBER}")
        conditions = _KEPT, self._deleted, f"NOT {_KEPT} AND {self._deleted} IS NOT TRUE", "true"
        counts = ", ".join(f"count(*) FILTER ({condition})" for condition in conditions)
        self.count, self.deleted, self.filtered, winners = scratch.execute(f"SELECT {counts} FROM finished")[0]
        self.duplicates = staged.count + staged.duplicates - winners

    def _gather(self, staged: StagedRows, columns: Sequence[Column], stored: pa.RecordBatchReader | None) -> None:
        masks = [_mask_of(index, column) for index, column in enumerate(columns)] if self._plan.mode == "patch" else []
        self._scratch.connection.register("staged", staged.numbered([*columns, *masks]))
        self._scratch.execute("CREATE TABLE gathered AS SELECT *, NULL::TIMESTAMPTZ AS _deleted_at FROM staged")
        if stored is not None:
            self._scratch.connection.register("stored", stored)
            self._scratch.execute(f"INSERT INTO gathered BY NAME SELECT *, -1 AS {_NUMBER} FROM stored")

    def _folded(self, columns: Sequence[Column], version: Column | None) -> str:
        """One row for each key, whose every column comes from the latest row that says anything about it."""
        is_patch, is_stored, key = (
            self._plan.mode == "patch",
            f"{_NUMBER} < 0",
            ", ".join(quote(c.name) for c in self._key),
        )
        order = [_NUMBER]
        if version:
            name = quote(version.name)
            # A patch or a tombstone with no version is news. A whole row with none is not.
            is_news = f"({name} IS NULL AND NOT {is_stored} AND {'true' if is_patch else self._deleted} IS TRUE)"
            casts = ("DECIMAL(38, 9)", "TIMESTAMPTZ") if version.type == TEXT else ()
            order[:0] = [is_news, *(f"{e} NULLS FIRST" for e in (*(f"TRY_CAST({name} AS {t})" for t in casts), name))]
        picks = [f"arg_max({_NUMBER}, {_RANK}) AS {_NUMBER}", "max(_deleted_at) AS _deleted_at"]
        for index, column in enumerate(columns):
            name = quote(column.name)
            says = quote(_mask_of(index, column).name) if is_patch else f"{self._deleted} IS NOT TRUE"
            # A tombstone keeps what it leaves out.
            says = "true" if column.keys == DELETED else f"{is_stored} OR {says} OR {name} IS NOT NULL"
            picks.append(name if column in self._key else f"arg_max_null({name}, {_RANK}) FILTER ({says}) AS {name}")
        ranked = (
            f"SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY {', '.join(order)}) AS {_RANK} FROM gathered"
        )
        # Where the stored row wins, nothing changes.
        return f"SELECT {', '.join(picks)} FROM ({ranked}) GROUP BY {key} HAVING arg_max({_NUMBER}, {_RANK}) >= 0"

    def _with_column(self, rows: str, column: SqlColumn) -> str:
        with _explaining(f"The column `{column.name}`"):
            found = str(self._scratch.connection.sql(f"SELECT ({column.sql}\n) FROM ({rows})").types[0])
        is_nested = found.endswith("]") or found.startswith(("STRUCT", "MAP"))
        type_ = exact_type(column.type or found.lower() if found.startswith("DECIMAL") else column.type)
        type_ = type_ or ColumnType("json" if is_nested else _TYPES.get(found, "text"))  # type: ignore[arg-type]
        if column.type in ("number", "time", "timestamp") and type_ == TEXT:
            type_ = ColumnType("float" if column.type == "number" else "instant")
        self.added.append(Column(own(column.name), column.name, type_))
        value = "NULL" if type_.name == "unknown" else f"CAST(({column.sql}\n) AS {self._scratch.spell(type_)})"
        return f"SELECT *, {value} AS {quote(column.name)} FROM ({rows})"

    def reader(self, columns: Sequence[Column]) -> pa.RecordBatchReader:
        return self._select(columns, _KEPT)

    def touched(self, key: Sequence[Column], array: Column | None) -> pa.RecordBatchReader:
        """Also the keys whose rows were removed, or no longer match `where`: their stored rows must go.

        With `array`, the keys whose items are replaced. A patch or a tombstone that lacks the array leaves them.
        """
        is_partial = "true" if self._plan.mode == "patch" else f"{self._deleted} IS TRUE"
        return self._select(key, f"NOT ({_KEPT} AND {is_partial} AND {quote(array.name)} IS NULL)" if array else "true")

    def _select(self, columns: Sequence[Column], condition: str) -> pa.RecordBatchReader:
        known = {name for (name, *_) in self._scratch.execute("DESCRIBE finished")}
        values = (
            f"{name if column.name in known else 'NULL'}::{self._scratch.spell(column.type)} AS {name}"
            for column, name in ((column, quote(column.name)) for column in columns)
        )
        # On a connection of its own, since a destination need not read it to the end.
        return DuckSession(self._scratch.connection.cursor()).query(
            f"SELECT {', '.join(values)} FROM finished WHERE {condition}"
        )


def _mask_of(index: int, column: Column) -> Column:
    return Column(presence(column.keys), f"\1given {index}", _BOOLEAN)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.BinderException, duckdb.CatalogException, duckdb.DataError, duckdb.InvalidInputException) as error:
        mend = "It names columns as `tapwell preview` shows them. `try_cast` gives null for a value that does not fit."
        raise Unloadable("sql-invalid", f"{what} failed: {first_lines(error)}.", mend) from error
