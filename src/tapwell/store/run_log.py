"""The receipts of past runs, as JSON text."""

from dataclasses import dataclass

from tapwell.store.database import Store


@dataclass(frozen=True)
class RunLog:
    store: Store

    def save(self, *, run_id: str, table: str, started_at: str, status: str, receipt: str) -> None:
        self.store.execute(
            "INSERT INTO runs VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET status = excluded.status, receipt = excluded.receipt",
            [run_id, table, started_at, status, receipt],
        )

    def latest(self, limit: int) -> list[str]:
        return self._receipts("ORDER BY started_at DESC LIMIT ?", limit)

    def starting_with(self, run_id: str) -> list[str]:
        return self._receipts("WHERE substr(id, 1, ?) = ? LIMIT 2", len(run_id), run_id)

    def unfinished(self) -> list[str]:
        return self._receipts("WHERE status = 'running'")

    def _receipts(self, condition: str, *parameters: object) -> list[str]:
        return [row[0] for row in self.store.execute(f"SELECT receipt FROM runs {condition}", parameters)]
