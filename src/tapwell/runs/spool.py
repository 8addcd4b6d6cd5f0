"""Typed rows on disk, for a commit that must go over them more than once."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa


class Spool:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._schema = path, schema
        path.write_bytes(b"")
        self._ends: list[int] = []

    @property
    def size_bytes(self) -> int:
        return self._ends[-1] if self._ends else 0

    def add(self, batch: pa.RecordBatch) -> None:
        # The file is not kept open: a large fold has more spools than a process may have files.
        if len(batch):
            with self._path.open("ab") as file:
                file.write(batch.serialize())
                self._ends.append(file.tell())

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path)) as file:
            for end in self._ends:
                yield pa.ipc.read_record_batch(file.read_buffer(end - file.tell()), self._schema)
