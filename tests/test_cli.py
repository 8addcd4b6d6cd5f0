"""The command line, as a process."""

import csv
import os
import pty
import subprocess
import sys
from decimal import Decimal

import pytest
from harness import Reply, records

import tapwell


def test_sync_prints_receipts_and_runs_keeps_them(api, desk):
    api.serve({"data": records(3), "total": 3})
    desk.define(rows="data", paging={"type": "offset", "param": "offset", "size": 10, "total": "total"})

    synced = desk.cli("sync", "--json")

    (receipt,) = synced.json
    expected = {"table": "api.items", "status": "succeeded", "rows": 3, "rejected": 0, "requests": 1, "error": None}
    assert (synced.status, synced.err) == (0, "")
    assert receipt.items() >= (expected | {"stopped_because": "the total was met", "total_met": True}).items()
    assert desk.cli("runs", "--json").json == [receipt]
    assert receipt["id"] in desk.cli("runs").out
    assert "met the API's total of 3" in desk.cli("runs", receipt["id"][:5]).out
    assert desk.cli("runs", "nothing").status == 2


@pytest.mark.parametrize(
    ("answer", "table", "status", "words"),
    [
        ([{"id": 1}, {}], {"key": "id"}, 3, "_tapwell.rejected"),
        (Reply({"message": "no \x1b[2J"}, 401), {}, 1, "[access-denied]"),
        ([], {"kee": "id"}, 2, "Did you mean `key`?"),
    ],
)
def test_the_exit_status_tells_how_a_sync_went(api, desk, answer, table, status, words):
    api.serve(answer)
    desk.define(**table)

    synced = desk.cli("sync")

    assert (synced.status, words in synced.out + synced.err) == (status, True)


def test_a_wrong_definition_is_json_when_json_was_asked_for(desk):
    desk.define(kee="id")

    assert desk.cli("sync", "--json").json["error"]["code"] == "unknown-key"


def test_var_overrides_a_sources_value(api, desk):
    api.serve(records(1))
    desk.define({"vars": {"org": "a"}}, params={"org": "{{ vars.org }}"})

    assert (desk.cli("sync", "api.items", "--var", "org=b=c").status, api.asked("org")) == (0, ["b=c"])


def test_check_tries_each_table_and_saves_nothing(api, desk):
    api.serve_pages([records(2), records(4, 2)])
    desk.define({"paging": {"type": "page", "param": "page"}}, {"items": {"path": "/items"}, "gone": {"path": "/gone"}})

    assert (desk.cli("check", "--offline").out, api.seen) == ("api.items: valid\napi.gone: valid\n", [])
    checked = desk.cli("check")

    assert (checked.status, checked.out) == (1, "api.items: ok, 2 rows on the first page\n")
    assert "api.gone: failed" in checked.err
    assert len(api.seen) == 2
    assert sorted(path.name for path in desk.root.iterdir()) == ["sources", "tapwell.yaml"]


def test_preview_shows_the_first_page_as_it_would_be_stored(api, desk):
    desk.load({"ID": 1.5})
    api.serve([{"id": 7, "ID": 2, "user": {"bornOn": "2000-01-02"}}])

    assert desk.cli("preview", "api.items", "--json").json == [{"id": 2, "id_2": 7, "user__born_on": "2000-01-02"}]
    assert "user__born_on  date     2000-01-02" in desk.cli("preview", "api.items").out
    assert desk.rows() == [{"id": 1.5}]


def test_sql_prints_exact_json(desk):
    desk.load(
        '{"z": 1234567890.123456789012, "big": 9007199254740993, "at": "2024-01-01T01:00:00+01:00", "tags": [1.10]}'
    )
    row = {
        "z": Decimal("1234567890.123456789012"),
        "big": 2**53 + 1,
        "at": "2024-01-01T00:00:00Z",
        "tags": [Decimal("1.10")],
    }

    assert list(desk.cli("sql", "from api.items", "--format", "json").json[0].items()) == list(row.items())
    assert desk.cli("sql", "from api.items where false", "--json").json == []
    assert desk.cli("sql", "select 1 a, 2 a from range(2)", "--format", "jsonl").out == '{"a":1,"a_2":2}\n' * 2


def test_sql_shows_times_in_the_projects_zone(desk):
    desk.load({"at": "2024-01-01T23:30:00Z"})
    (desk.root / "tapwell.yaml").write_text("timezone: Europe/Oslo")

    assert desk.cli("sql", 'select "at", "at"::date as day from api.items', "--json").json == [
        {"at": "2024-01-02T00:30:00+01:00", "day": "2024-01-02"}
    ]


def test_csv_cells_stay_text_in_a_spreadsheet(desk, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "+4712345678", 'a,"b"\nc']
    desk.load(*({"n": -1, "text": text} for text in texts))

    def export(*options):
        told = desk.cli("sql", "from api.items", "-o", tmp_path / "out.csv", *options).err
        with (tmp_path / "out.csv").open(newline="") as file:
            return list(csv.reader(file))[1:], told

    rows, told = export()
    assert rows == [["-1", text] for text in ["'=1+1", "'@SUM(A1)", "'-2+3", *texts[3:]]]
    assert "3 cells" in told
    assert export("--raw-csv") == ([["-1", text] for text in texts], "")


def test_a_table_on_screen_spells_out_control_characters(desk):
    desk.load({"n": 10, "text": "a\x1b[2Jb"}, {"n": 5, "text": None})

    assert desk.cli("sql", "from api.items").out == " n  text\n--  ---------\n10  a\\x1b[2Jb\n 5  NULL\n"


@pytest.mark.parametrize("query", ["selec 1", "from api.nothing", "delete from api.items", "", "select error('late')"])
def test_a_bad_query_is_explained_and_changes_nothing(desk, tmp_path, query):
    desk.load({"id": 1})
    (tmp_path / "out.csv").write_text("kept")

    result = desk.cli("sql", query, "-o", tmp_path / "out.csv")

    assert (result.status, "[query-failed]" in result.err) == (2, True)
    assert (desk.ids(), (tmp_path / "out.csv").read_text()) == ([1], "kept")


def test_a_terminal_shows_live_progress(api, desk):
    api.serve(lambda seen: records(7) if seen.number("page") == 1 else api.hang() or [])
    desk.define(paging={"type": "page", "param": "page"})
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tapwell", "-C", desk.root, "sync"]
    with subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        while b"7 rows" not in shown:
            shown += os.read(screen, 4096)
        assert process.poll() is None
        api.released.set()
        assert b"succeeded" in process.communicate()[0]
    os.close(screen)


def test_init_makes_a_project_and_overwrites_nothing(desk):
    (desk.root / "tapwell.yaml").write_text("timezone: UTC\n")
    (desk.root / ".gitignore").write_text("mine")

    assert desk.cli("init").status == desk.cli("init").status == desk.cli("init", "new").status == 0

    assert (desk.root / "tapwell.yaml").read_text() == "timezone: UTC\n"
    assert (desk.root / ".gitignore").read_text().splitlines()[:2] == ["mine", ".tapwell/"]
    assert tapwell.Project(desk.root / "new").runs() == []


def test_a_folder_that_is_no_project_says_so(desk):
    (desk.root / "tapwell.yaml").unlink()
    assert desk.load({"id": 1}).rows == 1
    (desk.root / "sources").rename(desk.root / "other")

    result = desk.cli("sync")

    assert (result.status, "tapwell init" in result.err) == (2, True)


def test_the_demo_leaves_a_project_and_can_be_run_again(desk):
    for _ in range(2):
        shown = desk.cli("demo", "play")
        assert (shown.status, "Norway" in shown.out) == (0, True)

    assert tapwell.Project(desk.root / "play").sql("select count(*) n from shop.orders").to_pylist() == [{"n": 5000}]
    assert desk.cli("demo", ".").status == 2
