"""An array of each row as a table of its own. It is made from the rows as they are stored, and so shares their fate."""

from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa

from tapwell.destinations.load import Read
from tapwell.records.columns import Column, ColumnType
from tapwell.records.document import items_of
from tapwell.records.recipe import Recipe
from tapwell.records.rows import Typing
from tapwell.records.shape import Keys, own
from tapwell.records.shaper import Provenance, Reshaped, Shaper
from tapwell.runs.stage import Stage

INDEX = Column(own("_index"), "_index", ColumnType("integer"))
_PARENTS_AT_ONCE = 2000
_WALK = Provenance("items", {})


def stage_items(stage: Stage, read: Read, links: Sequence[Column], typing: Typing, stored: Sequence[Keys]) -> None:
    """`read` gives the parents' link columns, and last their arrays as JSON text."""
    while True:
        stage.begin(stage.shape)
        shaper = Shaper(stage.shape, Recipe(), stored=stored)
        try:
            for batch in _pieces(read()):
                _add(stage, shaper, batch, links, typing)
        except Reshaped:
            continue
        return


def _pieces(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    for batch in reader:
        yield from (batch.slice(start, _PARENTS_AT_ONCE) for start in range(0, len(batch), _PARENTS_AT_ONCE))


def _add(stage: Stage, shaper: Shaper, parents: pa.RecordBatch, links: Sequence[Column], typing: Typing) -> None:
    arrays = [items_of(text) if text else [] for text in parents.columns[-1].to_pylist()]
    rows = list(chain.from_iterable(arrays))
    if not rows:
        return
    batch = shaper.finish(shaper.draft(rows, [_WALK] * len(rows), typing))
    owners = pa.array([number for number, items in enumerate(arrays) for _ in items], pa.int32())
    batch.columns |= {link.keys: column.take(owners) for link, column in zip(links, parents.columns, strict=False)}
    batch.columns[INDEX.keys] = pa.array([index for items in arrays for index in range(len(items))], pa.int64())
    stage.add(batch)
