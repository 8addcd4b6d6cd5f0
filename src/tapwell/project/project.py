"""The verbs of the library. The command line only calls these."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from filelock import Timeout

from tapwell.core.errors import DefinitionError, DestinationError, TapwellError
from tapwell.project.folder import SETTINGS_FILE, Folder
from tapwell.project.scaffold import own_folder, scaffold
from tapwell.runs.plan import TablePlan
from tapwell.runs.preview import Preview, preview_table
from tapwell.runs.receipt import Receipt, Watcher, read_receipts, settle_abandoned
from tapwell.runs.table_run import TableRun, Workplace, stored_state
from tapwell.runs.together import run_together
from tapwell.sources.client import Client
from tapwell.store.database import Store
from tapwell.store.run_log import RunLog


class Project:
    """A folder of definitions. Its files are read afresh by every call, and nothing stays open between calls."""

    def __init__(self, folder: str | PathLike[str] = ".") -> None:
        self.root = Path(folder).expanduser().resolve()
        if not (self.root / SETTINGS_FILE).exists():
            cause = f"There is no {SETTINGS_FILE} in {self.root}."
            raise DefinitionError(
                "not-a-project", cause, "Run `tapwell init` there, or name the project with `-C DIR`."
            )

    @classmethod
    def init(cls, folder: str | PathLike[str] = ".") -> Self:
        """Makes a project, or adds what an existing one lacks."""
        with _writing_files():
            scaffold(Path(folder).expanduser())
        return cls(folder)

    def sync(
        self,
        *names: str,
        vars: Mapping[str, Any] | None = None,
        watch: Watcher | None = None,
        raise_on_failure: bool = True,
    ) -> list[Receipt]:
        """Syncs the named `SOURCE` or `SOURCE.TABLE`, or everything, and returns a receipt for each table.

        A failing table does not stop the others. Its error is raised when all have ended, and holds `receipts`.
        """
        plans = Folder(self.root).plans(names, vars or {})
        with self._workplace() as workplace:

            async def run(plan: TablePlan, client: Client) -> TableRun:
                await (table_run := TableRun(plan, client, workplace, watch)).run()
                return table_run

            runs = run_together(plans, run)
        receipts = [run.receipt for run in runs]
        if raise_on_failure and (failed := next((run for run in runs if run.error), None)) and failed.error:
            failed.error.receipts = receipts
            failed.error.add_note(f"In the table {failed.receipt.table}.")
            raise failed.error
        return receipts

    def tables(self, *names: str, vars: Mapping[str, Any] | None = None) -> list[str]:
        """Validates the definitions, with no request, and returns the names of their tables."""
        return [str(plan.name) for plan in Folder(self.root).plans(names, vars or {})]

    def check(self, *names: str, vars: Mapping[str, Any] | None = None, watch: Watcher | None = None) -> list[Receipt]:
        """Validates the definitions, then tries each table's first page. Nothing is saved."""

        async def try_table(plan: TablePlan, client: Client) -> Receipt:
            receipt = Receipt(table=str(plan.name))
            try:
                await preview_table(plan, client, receipt, watch)
            except TapwellError as error:
                receipt.fail(error)
            return receipt

        return run_together(Folder(self.root).plans(names, vars or {}), try_table)

    def preview(self, table: str, *, vars: Mapping[str, Any] | None = None, watch: Watcher | None = None) -> Preview:
        """The first page of `SOURCE.TABLE`, as it would be stored. Nothing is saved."""
        plans = Folder(self.root).plans((table,), vars or {})
        if len(plans) > 1:
            choices = ", ".join(str(plan.name) for plan in plans)
            raise DefinitionError("name-unknown", f"`{table}` has several tables.", f"Name one of: {choices}.")
        return run_together(plans, lambda plan, client: preview_table(plan, client, Receipt(table=table), watch))[0]

    def sql(self, query: str, *, destination: str = "default") -> pa.Table:
        """The result of a query, which can only read."""
        with self.stream(query, destination=destination) as batches:
            return batches.read_all()

    @contextmanager
    def stream(self, query: str, *, destination: str = "default") -> Iterator[pa.RecordBatchReader]:
        """`sql` for results that do not fit in memory. Commits wait until the block ends."""
        with Folder(self.root).destination(destination).session(writing=False) as session:
            yield session.query(query)

    def runs(self, limit: int = 50) -> list[Receipt]:
        """The latest receipts, the newest first."""
        with self._settled_log() as log:
            return read_receipts(log.latest(limit))

    def run(self, run_id: str) -> Receipt:
        """One receipt, by its id or the start of it."""
        with self._settled_log() as log:
            found = read_receipts(log.starting_with(run_id))
        if len(found) != 1:
            cause = f"{'Several runs have' if found else 'No run has'} an id that starts with `{run_id}`."
            raise DefinitionError("name-unknown", cause, "`tapwell runs` lists the ids.")
        return found[0]

    @contextmanager
    def _workplace(self) -> Iterator[Workplace]:
        with _writing_files():
            folder = own_folder(self.root)
        with closing(Store(folder / "store.sqlite")) as store:
            yield Workplace(folder, RunLog(store))

    @contextmanager
    def _settled_log(self) -> Iterator[RunLog]:
        """A killed run never closed its receipt. One whose table is not locked is dead."""
        with self._workplace() as workplace:
            for table in {receipt.table for receipt in read_receipts(workplace.log.unfinished())}:
                with suppress(Timeout, TapwellError):
                    name, destination = Folder(self.root).whereabouts(table)
                    with workplace.table_lock(name).acquire(blocking=False):
                        settle_abandoned(workplace.log, table, stored_state(destination, name).generation)
            yield workplace.log


@contextmanager
def _writing_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename} cannot be written: {error.strerror}."
        raise DestinationError("disk-failed", cause, "Check the path, its permissions and the disk.") from error
