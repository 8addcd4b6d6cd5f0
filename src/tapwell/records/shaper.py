"""Rows of JSON to one batch of columns: in bulk where the known shape fits, carefully where it does not."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw

from tapwell.core.places import Path
from tapwell.records.bulk import BulkReader, BulkReading, as_arrow
from tapwell.records.careful import CarefulReading, TooWide, compact
from tapwell.records.shape import Field, Keys


class Rejection(msgspec.Struct, array_like=True):
    reason: str
    raw: str


@dataclass
class Batch:
    """A column that would hold only nulls is left out."""

    count: int
    columns: dict[Keys, pa.Array]
    rejected: list[Rejection]
    repairs: Counter[str]


@dataclass
class Draft:
    rows: Sequence[Raw]
    lines: bytes
    rejected: list[Rejection]
    reader: BulkReader
    reading: BulkReading | None


class Reshaped(Exception):
    """An object that earlier batches flattened turned out to have data for keys, so they must be read again."""


class Shaper:
    """`draft` may run in several threads at once. `finish` must be called in the order of the rows."""

    def __init__(self, shape: Field, *, key: Sequence[Path] = (), stored: Collection[Keys] = ()) -> None:
        self.shape = shape
        self.has_rows = False
        self._key = key
        self._stored = stored
        self._reader = BulkReader(shape)

    def draft(self, rows: Sequence[Raw]) -> Draft:
        lines, rejected = b"\n".join(rows), []
        if not _is_utf8(lines):
            rejected = [_rejection("It is not valid UTF-8.", row) for row in rows if not _is_utf8(bytes(row))]
            rows = [row for row in rows if _is_utf8(bytes(row))]
            lines = b"\n".join(rows)
        reader = self._reader
        return Draft(rows, lines, rejected, reader, reader.read(len(rows), lines))

    def finish(self, draft: Draft) -> Batch:
        bulk = draft.reading
        if bulk is None and draft.reader is not self._reader:
            bulk = self._reader.read(len(draft.rows), draft.lines)
        while True:
            try:
                reading = self._read(draft.rows, bulk)
                break
            except TooWide as too_wide:
                self._seal(too_wide.keys)
                bulk = None
        if self.shape != self._reader.shape:
            self._reader = BulkReader(self.shape)
        self.has_rows = True
        batch = Batch(len(draft.rows), reading.columns, draft.rejected, reading.repairs)
        for path in self._key:
            draft.rows = self._reject_keyless(batch, draft.rows, path)
        return batch

    def _read(self, rows: Sequence[Raw], bulk: BulkReading | None) -> CarefulReading:
        reading = CarefulReading(self.shape)
        if bulk is None:
            reading.read((), compact(rows))
            return reading
        reading.columns |= bulk.columns
        for keys, kind in bulk.kinds.items():
            self.shape.at(keys).kinds.add(kind)
        for keys, tokens in bulk.tokens.items():
            reading.read(keys, tokens)
        return reading

    def _seal(self, keys: Keys) -> None:
        """Columns that the table already has, and the key, go on being filled."""
        wanted = [*self._stored, *(self.shape.locate(path) or path.names for path in self._key)]
        self.shape.at(keys).seal([inner[len(keys) :] for inner in wanted if inner[: len(keys)] == keys])
        if self.has_rows:
            raise Reshaped

    def _reject_keyless(self, batch: Batch, rows: Sequence[Raw], path: Path) -> Sequence[Raw]:
        keys = self.shape.locate(path)
        column = pa.nulls(batch.count) if keys is None else batch.columns.get(keys, pa.nulls(batch.count))
        if not column.null_count:
            return rows
        kept = column.is_valid()
        reason = f"Its key `{path.text}` has no value."
        batch.rejected += [_rejection(reason, rows[index]) for index in pc.indices_nonzero(column.is_null()).tolist()]
        batch.columns = {keys: array.filter(kept) for keys, array in batch.columns.items()}
        batch.count -= column.null_count
        return [rows[index] for index in pc.indices_nonzero(kept).tolist()]


def _rejection(reason: str, row: Raw) -> Rejection:
    return Rejection(reason, bytes(row).decode(errors="backslashreplace"))


def _is_utf8(text: bytes) -> bool:
    try:
        as_arrow(text).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
