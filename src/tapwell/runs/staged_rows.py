"""A stage's rows as they will be stored: typed, and with one row for each key."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tapwell.destinations.adapter import quote
from tapwell.destinations.duck import scratch
from tapwell.records.columns import Column, typed_batch
from tapwell.runs.stage import Stage

_NUMBER = "row number"  # No column's name holds a space.


class StagedRows:
    """`between_batches` may raise to stop a read."""

    def __init__(self, stage: Stage, key: Sequence[Column], between_batches: Callable[[], None]) -> None:
        self._stage = stage
        self._between_batches = between_batches
        self._superseded = pa.array([], pa.int64())
        if key and stage.count > 1 and not self._is_strictly_sorted(key[0]):
            self._superseded = self._find_superseded(key)

    @property
    def duplicates(self) -> int:
        return len(self._superseded)

    @property
    def count(self) -> int:
        return self._stage.count - self.duplicates

    def reader(self, columns: Sequence[Column]) -> pa.RecordBatchReader:
        schema = pa.schema([column.arrow for column in columns])
        return pa.RecordBatchReader.from_batches(schema, (self._kept(*entry) for entry in self._typed(columns)))

    def count_different(self, columns: Sequence[Column]) -> int:
        """How many of all the staged rows differ in any column."""
        names = ", ".join(quote(column.name) for column in columns)
        return int(self._ask(columns, f"SELECT count(DISTINCT hash({names})) FROM staged")[0].as_py())

    def _typed(self, columns: Sequence[Column]) -> Iterator[tuple[int, pa.RecordBatch]]:
        start = 0
        for count, arrays in self._stage.batches([column.keys for column in columns]):
            self._between_batches()
            yield start, typed_batch(count, arrays, columns)
            start += count

    def _kept(self, start: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        stop = start + len(batch)
        first, last = (bisect_left(self._superseded, end, key=lambda number: number.as_py()) for end in (start, stop))
        if first == last:
            return batch
        return batch.filter(pc.invert(pc.is_in(pa.arange(start, stop), self._superseded[first:last])))

    def _is_strictly_sorted(self, column: Column) -> bool:
        """Many APIs list by id, which proves the keys unique for a tenth of the price of grouping them."""
        rises = falls = True
        last = pa.array([], column.type.arrow)
        for _, batch in self._typed([column]):
            values = pa.concat_arrays([last, batch.column(0)])
            earlier, later, last = values[:-1], values[1:], values[-1:]
            rises = rises and not pc.less(earlier, later).false_count
            falls = falls and not pc.greater(earlier, later).false_count
            if not (rises or falls):
                return False
        return True

    def _find_superseded(self, key: Sequence[Column]) -> pa.Array:
        """The numbers of the rows that a later one with the same key replaces, in order."""
        names, number = ", ".join(quote(column.name) for column in key), quote(_NUMBER)
        if not len(self._ask(key, f"SELECT 1 FROM staged GROUP BY {names} HAVING count(*) > 1 LIMIT 1")):
            return self._superseded
        latest = f"max({number}) OVER (PARTITION BY {names})"
        return self._ask(key, f"SELECT {number} FROM staged QUALIFY {number} < {latest} ORDER BY 1")

    def _ask(self, columns: Sequence[Column], sql: str) -> pa.Array:
        schema = pa.schema([*(column.arrow for column in columns), pa.field(_NUMBER, pa.int64())])
        numbered = (
            batch.append_column(_NUMBER, pa.arange(start, start + len(batch))) for start, batch in self._typed(columns)
        )
        with scratch() as connection:
            connection.register("staged", pa.RecordBatchReader.from_batches(schema, numbered))
            return connection.sql(sql).to_arrow_table().column(0).combine_chunks()
