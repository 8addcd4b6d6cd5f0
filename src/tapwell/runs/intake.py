"""Gathers pages into batches, and shapes and stages them in threads while the fetching goes on."""

import asyncio
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from msgspec import Raw

from tapwell.records.shaper import Shaper
from tapwell.runs.stage import Stage
from tapwell.sources.paging.progress import Progress
from tapwell.sources.paging.walk import Step

_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 20_000
_FIRST_BATCH_ROWS = 200
_THREADS = 2
# A kill repeats no more fetching than this, even if the next request hangs.
_STAGE_WITHIN_SECONDS = 0.4


@dataclass
class _Chunk:
    rows: list[Raw] = field(default_factory=list)
    size_bytes: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    walks: dict[str, Progress] = field(default_factory=dict)


class Intake:
    """Whatever was added is staged when the block ends, also when it ends in an error."""

    def __init__(self, stage: Stage, shaper: Shaper) -> None:
        self._stage, self._shaper = stage, shaper
        self._threads = ThreadPoolExecutor(_THREADS, "tapwell-shape")
        self._chunk = _Chunk()
        self._jobs: deque[Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._has_flushed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            self._flush()
            await self._wait(leaving=0)
        except Exception:
            if error is None:
                raise
        finally:
            self._threads.shutdown()

    async def add(self, walk: str, step: Step) -> None:
        self._chunk.walks[walk] = step.progress
        if step.page:
            self._chunk.rows += step.page.rows
            self._chunk.size_bytes += len(step.page.response.body)
            self._chunk.repairs += step.page.document.repairs
        # The first rows go at once: the sooner they teach the shape, the fewer take the careful path.
        teaches = not self._has_flushed and len(self._chunk.rows) >= _FIRST_BATCH_ROWS
        if teaches or self._chunk.size_bytes >= _BATCH_BYTES or len(self._chunk.rows) >= _BATCH_ROWS:
            self._flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_STAGE_WITHIN_SECONDS, self._flush)
        await self._wait(leaving=_THREADS + 1)

    async def _wait(self, *, leaving: int) -> None:
        while self._jobs and (len(self._jobs) > leaving or self._jobs[0].done()):
            await asyncio.shield(asyncio.wrap_future(self._jobs[0]))
            self._jobs.popleft()  # A failed job stays, so that no later one is staged after it.

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        chunk, self._chunk, self._timer = self._chunk, _Chunk(), None
        if not chunk.walks:
            return
        self._has_flushed = True
        # One huge page becomes several batches, of which the last carries the progress.
        pieces = max(1, chunk.size_bytes // _BATCH_BYTES, len(chunk.rows) // _BATCH_ROWS)
        length = max(1, -(-len(chunk.rows) // pieces))
        starts = range(0, max(1, len(chunk.rows)), length)
        for start in starts:
            previous = self._jobs[-1] if self._jobs else None
            rows, ended = chunk.rows[start : start + length], chunk if start == starts[-1] else None
            self._jobs.append(self._threads.submit(self._take, rows, ended, previous))

    def _take(self, rows: list[Raw], ended: _Chunk | None, previous: Future[None] | None) -> None:
        draft = self._shaper.draft(rows) if rows else None
        if previous:
            previous.result()
        if draft:
            batch = self._shaper.finish(draft)
            batch.repairs += ended.repairs if ended else Counter()
            self._stage.add(batch)
        if ended:
            self._stage.checkpoint(ended.walks)
