"""A query's result as a table, JSON, JSON Lines or CSV."""

import csv
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec
import pyarrow as pa

from tapwell.cli.text import counted, grid
from tapwell.core.errors import DefinitionError
from tapwell.core.templates import encode_json, to_text
from tapwell.records.columns import JSON_MARK

MOST_TABLE_ROWS = 1000
_BY_ENDING = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".txt": "table"}
# A signed number, such as a phone number, runs nothing.
_FORMULA = re.compile(r"(?![-+][\d .,]*\Z)(?:\s*[-+=@]|[\t\r])")


def write_result(batches: pa.RecordBatchReader, format: str | None, file: Path | None, *, guard_formulas: bool) -> None:
    format = format or (_BY_ENDING.get(file.suffix.lower()) if file else "table")
    if format is None:
        cause = f"The ending of {file} does not say which format to write."
        raise DefinitionError("value-invalid", cause, "Add `--format`, or end it in .csv, .json or .jsonl.")
    with _opened(file) as out:
        if format == "csv":
            _write_csv(batches, out, guard_formulas=guard_formulas)
        elif format == "table":
            write_table(batches, out, most_rows=MOST_TABLE_ROWS if out.isatty() else None)
        else:
            write_json(batches, out, as_lines=format == "jsonl")


@contextmanager
def _opened(file: Path | None) -> Iterator[TextIO]:
    """A query that fails half-way leaves the old file."""
    try:
        if file is None:
            yield sys.stdout
            sys.stdout.flush()
        elif file.exists() and not file.is_file():
            with file.open("w", encoding="utf-8", newline="") as out:
                yield out
        else:
            partial = file.resolve().with_name(f".{file.name}.{os.getpid()}")
            try:
                with partial.open("w", encoding="utf-8", newline="") as out:
                    yield out
                partial.replace(file.resolve())
            finally:
                partial.unlink(missing_ok=True)
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = f"{file or 'The output'} cannot be written: {error.strerror}."
        raise DefinitionError("disk-failed", cause, "Check the path, its permissions and the disk.") from error


def _values(array: pa.Array) -> list[Any]:
    if pa.types.is_interval(array.type):
        return [span and f"P{span.months}M{span.days}DT{span.nanoseconds / 1e9:f}S" for span in array.to_pylist()]
    try:
        return array.to_pylist(maps_as_pydicts="strict")  # type: ignore[no-any-return]
    except (OverflowError, ValueError):  # A time that Python cannot hold, such as 'infinity'.
        return array.cast(pa.string()).to_pylist()  # type: ignore[no-any-return]


def _rows(batches: pa.RecordBatchReader, *, embed_json: bool = False) -> Iterator[list[tuple[Any, ...]]]:
    for batch in batches:
        columns = [_values(array) for array in batch.columns]
        for index, field in enumerate(batch.schema):
            if embed_json and field.metadata == JSON_MARK:
                columns[index] = [text and msgspec.Raw(msgspec.json.format(text, indent=-1)) for text in columns[index]]
        yield list(zip(*columns, strict=True))


def _unique(names: list[str]) -> list[str]:
    unique: dict[str, None] = {}
    for name in names:
        spelled, number = name, 1
        while spelled in unique or (number > 1 and spelled in names):
            spelled = f"{name}_{(number := number + 1)}"
        unique[spelled] = None
    return list(unique)


def write_json(batches: pa.RecordBatchReader, out: TextIO, *, as_lines: bool) -> None:
    names, has_rows = _unique(batches.schema.names), False
    for rows in filter(None, _rows(batches, embed_json=True)):
        objects = [encode_json(dict(zip(names, row, strict=True))) for row in rows]
        if as_lines:
            out.write(b"\n".join(objects).decode() + "\n")
        else:
            out.write((",\n" if has_rows else "[") + b",\n".join(objects).decode())
        has_rows = True
    if not as_lines:
        out.write("]\n" if has_rows else "[]\n")


def _cell(value: Any) -> str:
    text = repr(value) if isinstance(value, float) else to_text(value)
    return text if isinstance(value, str) or not text.startswith('"') else text[1:-1]


def _write_csv(batches: pa.RecordBatchReader, out: TextIO, *, guard_formulas: bool) -> None:
    writer, guarded = csv.writer(out), 0

    def cell(value: Any) -> str:
        nonlocal guarded
        if guard_formulas and isinstance(value, str) and _FORMULA.match(value):
            guarded += 1
            return f"'{value}"
        return _cell(value)

    writer.writerow(map(cell, batches.schema.names))
    for rows in _rows(batches):
        writer.writerows(map(cell, row) for row in rows)
    if guarded:
        note = f"Put ' before {counted(guarded, 'cell')} that a spreadsheet would run. `--raw-csv` leaves it out."
        print(note, file=sys.stderr)


def cells_of(array: pa.Array) -> list[str]:
    return ["NULL" if value is None else _cell(value) for value in _values(array)]


def write_table(batches: pa.RecordBatchReader, out: TextIO, *, most_rows: int | None) -> None:
    cells: list[tuple[str, ...]] = []
    for batch in batches:
        cells += zip(*map(cells_of, batch.columns), strict=True)
        if most_rows is not None and len(cells) > most_rows:
            break
    is_number = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    numeric = {index for index, field in enumerate(batches.schema) if any(test(field.type) for test in is_number)}
    out.write(grid(batches.schema.names, cells[:most_rows], numeric))
    if most_rows is not None and len(cells) > most_rows:
        print(f"Only the first {most_rows:,} rows are shown. `--format csv` gives them all.", file=sys.stderr)
