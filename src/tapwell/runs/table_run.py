"""One run of one table: wait for its turn, resume or begin a stage, read, commit, and leave a receipt."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from tapwell.core.errors import DestinationError, TapwellError
from tapwell.destinations.adapter import Destination, TableName
from tapwell.destinations.state import TableState, read_state
from tapwell.records.shaper import Reshaped
from tapwell.runs.committing import Unloadable, commit_stage
from tapwell.runs.plan import TablePlan
from tapwell.runs.reading import read_into
from tapwell.runs.receipt import Receipt, Reporter, Watcher, interruption, save_receipt, settle_abandoned
from tapwell.runs.stage import Stage, World
from tapwell.sources.client import Client
from tapwell.sources.paging.progress import PagingFault, ReadAgain
from tapwell.store.run_log import RunLog

MOST_READS = 3

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workplace:
    """The project's own folder, and what is kept there."""

    folder: Path
    log: RunLog

    def stage_folder(self, table: TableName) -> Path:
        return self.folder / "stage" / table.identity

    def table_lock(self, table: TableName) -> BaseFileLock:
        return FileLock(self.folder / "locks" / f"{table.identity}.lock", thread_local=False)


def stored_state(destination: Destination, table: TableName, on_wait: Callable[[], None] = lambda: None) -> TableState:
    if not destination.exists:
        return TableState()
    with destination.session(writing=False, on_wait=on_wait) as session:
        return read_state(session, table)


@contextmanager
def named_errors(plan: TablePlan) -> Iterator[None]:
    """Whatever goes wrong comes out as one of our errors, with no secret in it."""
    error: TapwellError
    try:
        yield
        return
    except TapwellError as raised:
        error = raised
    except OSError as raised:
        mend = "Check the disk's free space and permissions, and run again."
        error = DestinationError("disk-failed", f"The rows could not be staged: {raised}.", mend)
    except Exception as raised:
        mend = "This is a fault in Tapwell; please report it. The table is as it was."
        error = TapwellError("internal", f"{type(raised).__name__}: {raised}.", mend).with_traceback(
            raised.__traceback__
        )
    raise plan.connection.mask.hide_in(error)


class TableRun:
    def __init__(self, plan: TablePlan, client: Client, workplace: Workplace, watcher: Watcher | None) -> None:
        self.receipt = Receipt(table=str(plan.name))
        self.error: TapwellError | None = None
        self._plan, self._client, self._workplace = plan, client, workplace
        self._reporter = Reporter(self.receipt, plan.connection.mask, watcher)
        self._cancelled = threading.Event()
        self._has_announced_wait = False

    async def run(self) -> None:
        self.receipt.started_at = datetime.now(UTC)
        async with self._turn():
            try:
                with named_errors(self._plan):
                    await self._read_and_commit()
            except TapwellError as error:
                self.error = error
            finally:
                if self.receipt.status == "running":
                    self.receipt.fail(self.error or interruption())
                self._reporter.announce()
                save_receipt(self._workplace.log, self.receipt)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        lock = self._workplace.table_lock(self._plan.name)
        for tries in count():
            try:
                lock.acquire(blocking=False)
                break
            except Timeout:
                if not tries:
                    self._reporter.announce("Waiting for another run of this table.")
                await asyncio.sleep(0.1)
        try:
            yield
        finally:
            lock.release()

    async def _read_and_commit(self) -> None:
        plan, log = self._plan, self._workplace.log
        state = await self._in_thread(lambda: stored_state(plan.destination, plan.name, self._wait_for_destination))
        settle_abandoned(log, self.receipt.table, state.generation)
        save_receipt(log, self.receipt)
        now = datetime.now(UTC)
        world = World(plan.fingerprint, state.generation, now.astimezone(plan.timezone).date())
        stage = Stage(self._workplace.stage_folder(plan.name), plan.connection.mask, world, now, state.shape.copy())
        if await self._in_thread(stage.resume):
            self.receipt.resumed_rows = stage.count
            self._reporter.announce(f"Resuming after {stage.count:,} rows that an earlier run read.")
        else:
            stage.begin(stage.shape)
        try:
            await self._load(stage, state)
        except (PagingFault, Unloadable):
            stage.discard()
            raise
        stage.discard()

    async def _load(self, stage: Stage, state: TableState) -> None:
        reads = 1
        while True:
            try:
                await read_into(stage, self._plan, state, self._client, self._reporter)
                return await self._in_thread(lambda: self._commit(stage, state, is_second_read=reads > 1))  # noqa: B023
            except Reshaped:
                self._reporter.announce("An object has data for keys, and becomes one JSON column. Starting over.")
                stage.begin(stage.shape)
            except ReadAgain as error:
                reads += not self.receipt.resumed_rows
                if reads > MOST_READS:
                    raise
                self._reporter.announce(f"{error.cause} Starting over.")
                stage.begin(state.shape.copy())
            self.receipt.resumed_rows = 0

    def _commit(self, stage: Stage, state: TableState, *, is_second_read: bool) -> None:
        with self._plan.destination.session(writing=True, on_wait=self._wait_for_destination) as session:
            commit_stage(
                session,
                self._plan,
                state,
                stage,
                self.receipt,
                is_second_read=is_second_read,
                between_batches=self._stop_if_cancelled,
            )
            # If a kill lands between the commit and the last save, `settle_abandoned` finds the counts here.
            save_receipt(self._workplace.log, self.receipt)
        self.receipt.succeed()

    def _wait_for_destination(self) -> None:
        self._stop_if_cancelled()
        if not self._has_announced_wait:
            self._has_announced_wait = True
            self._reporter.announce("Waiting for the database, which is in use.")

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise interruption()

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        """A cancelled run waits for its thread, so the receipt always tells whether the commit happened."""
        job = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            self._cancelled.set()
            await asyncio.gather(job, return_exceptions=True)
            raise
