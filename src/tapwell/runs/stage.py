"""A run's rows on local disk: Arrow files, and a journal of the paging progress that they account for.

Nothing here is synced to the disk. A checksum tells instead whether a file outlived a power cut.
"""

import shutil
import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import date, datetime
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from tapwell.core.errors import SourceError
from tapwell.core.secrets import Mask
from tapwell.records.rows import Rejection, Typing
from tapwell.records.shape import Field, Keys
from tapwell.records.shaper import Batch
from tapwell.sources.paging.progress import Progress

LONGEST_IDLE_HOURS = 6
_STAGE_VERSION = 2

Runs = list[tuple[str, int]]


class Unloadable(SourceError):
    """The staged rows must not be stored, now or by a later run."""


class World(msgspec.Struct, frozen=True):
    """What must be unchanged for a stage to be resumed."""

    fingerprint: str
    generation: str | None
    today: date
    is_full: bool
    version: int = _STAGE_VERSION


class _Header(msgspec.Struct):
    world: World
    now: datetime


class _Part(msgspec.Struct):
    runs: Runs
    rejected: dict[str, int]  # By walk.
    repairs: dict[str, int]
    checksums: dict[str, int]
    typing: Typing


class _Checkpoint(msgspec.Struct):
    parts: list[_Part]
    walks: dict[str, Progress]
    shape: Field | None


class Stage:
    def __init__(self, folder: Path, mask: Mask, world: World, now: datetime, shape: Field) -> None:
        self.now = now
        self.shape = shape
        self.walks: dict[str, Progress] = {}
        self._folder, self._journal = folder, folder / "journal.jsonl"
        self._mask = mask
        self._world = world
        self._parts: list[_Part] = []
        self._journaled_parts = 0
        self._journaled_shape = b""
        self._resumed_parts = 0
        self._live: Collection[str] | None = None

    def _is_live(self, walk: str) -> bool:
        return self._live is None or walk in self._live

    def _count(self, parts: Iterable[_Part]) -> int:
        return sum(count for part in parts for walk, count in part.runs if self._is_live(walk))

    @property
    def count(self) -> int:
        return self._count(self._parts)

    @property
    def resumed_count(self) -> int:
        return self._count(self._parts[: self._resumed_parts])

    @property
    def rejected_count(self) -> int:
        return self.rejected_by_walk().total()

    def rejected_by_walk(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for part in self._parts:
            counts.update({walk: count for walk, count in part.rejected.items() if self._is_live(walk)})
        return counts

    @property
    def typing(self) -> Typing:
        return max((part.typing for part in self._parts), default=Typing.JSON)

    def keep_only(self, walks: Collection[str]) -> None:
        """Hides the rows of walks that were given up, or that this run no longer needs."""
        self._live = walks

    @property
    def size_bytes(self) -> int:
        return sum((self._folder / name).stat().st_size for part in self._parts for name in part.checksums)

    def spare_folder(self) -> Path:
        """For a commit's working files. It goes when the stage does."""
        (folder := self._folder / "spare").mkdir(exist_ok=True)
        return folder

    def beside(self, shape: Field) -> "Stage":
        """A stage for rows that are made from this one's."""
        return Stage(self.spare_folder() / "stage", self._mask, self._world, self.now, shape)

    @property
    def repairs(self) -> Counter[str]:
        return sum((Counter(part.repairs) for part in self._parts if part.repairs), Counter())

    def resume(self) -> bool:
        """Takes over what an earlier run left, if it is whole and still true."""
        try:
            if time.time() - self._journal.stat().st_mtime > LONGEST_IDLE_HOURS * 3600:
                return False
            # A kill can leave half a line at the end.
            first, *lines, torn = self._journal.read_bytes().split(b"\n")
            header = msgspec.json.decode(first, type=_Header)
            if header.world != self._world or not lines:
                return False
            checkpoints = [msgspec.json.decode(line, type=_Checkpoint) for line in lines]
            parts = [part for checkpoint in checkpoints for part in checkpoint.parts]
            files = (entry for part in parts for entry in part.checksums.items())
            if any(zlib.crc32((self._folder / name).read_bytes()) != checksum for name, checksum in files):
                return False
            walks = {name: self._unfolded(at) for checkpoint in checkpoints for name, at in checkpoint.walks.items()}
        except (OSError, ValueError, KeyError, msgspec.DecodeError):
            return False
        with self._journal.open("r+b") as journal:
            journal.truncate(self._journal.stat().st_size - len(torn))
        self.now, self.walks, self._parts, self._journaled_parts = header.now, walks, parts, len(parts)
        self._resumed_parts = len(parts)
        self.shape = next(checkpoint.shape for checkpoint in reversed(checkpoints) if checkpoint.shape)
        return True

    def begin(self, shape: Field) -> None:
        self.discard()
        self.shape, self.walks, self._parts, self._journaled_parts, self._journaled_shape = shape, {}, [], 0, b""
        self._resumed_parts, self._live = 0, None
        self._folder.mkdir(parents=True, exist_ok=True)
        self._append(_Header(self._world, self.now))

    def discard(self) -> None:
        self._journal.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, batch: Batch) -> None:
        """The batch counts for a resumed run only once a checkpoint follows it."""
        files = {}
        if batch.count and batch.columns:
            table = pa.table({msgspec.json.encode(keys).decode(): array for keys, array in batch.columns.items()})
            sink = pa.BufferOutputStream()
            with pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_table(table)
            files[f"{len(self._parts)}.arrow"] = sink.getvalue()
        if batch.rejected:
            files[f"{len(self._parts)}.rejected"] = msgspec.json.encode(batch.rejected)
        for name, content in files.items():
            (self._folder / name).write_bytes(content)
        checksums = {name: zlib.crc32(content) for name, content in files.items()}
        rejected = Counter(rejection.walk for rejection in batch.rejected)
        self._parts.append(_Part(batch.runs, dict(rejected), dict(batch.repairs), checksums, batch.typing))

    def checkpoint(self, walks: dict[str, Progress]) -> None:
        shape = msgspec.json.encode(self.shape)
        changed = self.shape if shape != self._journaled_shape else None
        folded = {name: self._folded(progress) for name, progress in walks.items()}
        self._append(_Checkpoint(self._parts[self._journaled_parts :], folded, changed))
        self.walks |= walks
        self._journaled_parts, self._journaled_shape = len(self._parts), shape

    def batches(self, fields: Collection[Keys]) -> Iterator[tuple[Runs, dict[Keys, pa.Array]]]:
        """Each batch's walks, and those of these fields that have values in it."""
        wanted = {msgspec.json.encode(keys).decode(): keys for keys in fields}
        for index, part in enumerate(self._parts):
            if not (runs := [run for run in part.runs if self._is_live(run[0])]):
                continue
            arrays = self._read(self._folder / f"{index}.arrow", wanted) if f"{index}.arrow" in part.checksums else {}
            if len(runs) < len(part.runs):
                live = pa.concat_arrays([pa.repeat(self._is_live(walk), count) for walk, count in part.runs])
                arrays = {keys: array.filter(live) for keys, array in arrays.items()}
            yield runs, arrays

    def values(self, keys: Keys) -> Iterator[pa.Array]:
        return (arrays[keys] for _, arrays in self.batches([keys]) if arrays)

    def rejected(self) -> Iterator[list[Rejection]]:
        for index, part in enumerate(self._parts):
            if part.rejected:
                rejections = msgspec.json.decode(
                    (self._folder / f"{index}.rejected").read_bytes(), type=list[Rejection]
                )
                yield [rejection for rejection in rejections if self._is_live(rejection.walk)]

    def _read(self, path: Path, wanted: dict[str, Keys]) -> dict[Keys, pa.Array]:
        with pa.OSFile(str(path)) as file:
            included = [index for index, name in enumerate(pa.ipc.open_file(file).schema.names) if name in wanted]
            if not included:
                return {}
            options = pa.ipc.IpcReadOptions(included_fields=included, use_threads=False)
            batch = pa.ipc.open_file(file, options=options).get_batch(0)
        return {wanted[name]: array for name, array in zip(batch.schema.names, batch.columns, strict=True)}

    def _append(self, entry: _Header | _Checkpoint) -> None:
        with self._journal.open("ab") as journal:
            journal.write(msgspec.json.encode(entry) + b"\n")

    # A next link may repeat the API key.
    def _folded(self, progress: Progress) -> Progress:
        return replace(progress, at=self._mask.fold(progress.at)) if isinstance(progress.at, str) else progress

    def _unfolded(self, progress: Progress) -> Progress:
        return replace(progress, at=self._mask.unfold(progress.at)) if isinstance(progress.at, str) else progress
