"""Rows are edited, added and deleted between and during runs, and runs are killed. One clean run must catch up."""

import random
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from harness import HANG_UP, finish

PAGING = {
    "offset": {"type": "offset", "param": "offset", "total": "total"},
    "cursor": {"type": "cursor", "param": "after", "next": "next"},
}
MODES = {
    "replace": {},
    "merge": {"mode": "merge"},
    "incremental": {"params": {"since": "{{ since }}"}, "incremental": {"field": "at", "start": "2020-01-01"}},
}


class Model:
    def __init__(self, seed, order):
        self.chance, self.order, self.lock = random.Random(seed), order, threading.Lock()
        past = datetime(2024, 1, 1, tzinfo=UTC)
        self.rows = {
            n: {"id": n, "at": past + timedelta(days=self.chance.randrange(30)), "v": 0} for n in range(0, 600, 10)
        }
        self.is_busy, self.process, self.requests_to_live, self.kills = True, None, 0, 0

    def change(self):
        id = self.chance.choice(sorted(self.rows))
        action = self.chance.choice(["edit", "edit", "add", "delete"])
        if action == "delete":
            del self.rows[id]
        else:
            id += self.chance.randint(1, 9) * (action == "add")
            self.rows[id] = {"id": id, "at": datetime.now(UTC), "v": self.chance.randrange(10**6)}

    def answer(self, seen):
        with self.lock:
            self.requests_to_live -= 1
            if self.process and self.requests_to_live == 0:
                time.sleep(self.chance.choice([0, 0.5]))  # Long enough, or not, for the last pages to be staged.
                self.process.kill()
                self.kills += 1
                return HANG_UP
            if self.is_busy and self.chance.random() < 0.3:
                self.change()
            since = datetime.fromisoformat(seen.query.get("since", "2000-01-01T00:00:00Z"))
            rows = [row for row in self.rows.values() if row["at"] >= since and row["id"] > seen.number("after", -1)]
            page = sorted(rows, key=lambda row: (row[self.order], row["id"]))[seen.number("offset") :][:7]
            data = [row | {"at": row["at"].isoformat()} for row in page]
            return {"data": data, "total": len(rows), "next": page[-1]["id"] if len(rows) > 7 and page else None}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("seed", "paging", "order"), [(1, "cursor", "id"), (2, "offset", "id"), (3, "offset", "at")])
def test_one_clean_run_makes_the_table_equal_the_server(api, desk, mode, seed, paging, order):
    model = Model(seed, order)
    api.serve(model.answer)
    desk.define(rows="data", key="id", paging=PAGING[paging], **MODES[mode])

    for is_killed in (True, False, True, True, False, True):
        for _ in range(model.chance.randrange(12)):
            model.change()
        if is_killed:
            model.requests_to_live, model.process = model.chance.randint(1, 6), desk.start("sync")
            finish(model.process)
            model.process = None
        else:
            desk.sync(raise_on_failure=False)
    model.is_busy = False
    # A run that resumes is the second half of one during which rows changed, so it is not yet the clean one.
    if desk.sync(full=mode == "merge").resumed_rows:
        desk.sync(full=mode == "merge")

    stored = desk.query("from api.items order by id")
    if mode == "incremental":
        stored = [row for row in stored if row["id"] in model.rows]
    assert (stored, model.kills > 0) == ([model.rows[id] for id in sorted(model.rows)], True)
