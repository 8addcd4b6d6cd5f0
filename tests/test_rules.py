"""Rules, macros and pace."""

import threading
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from harness import Reply, records

BODY = {
    "data": records(1),
    "n": 50021,
    "text": "NO AUTH",
    "none": None,
    "ok": True,
    "list": [{"c": "a"}, {"c": "b&&c"}],
}


@pytest.mark.parametrize(
    ("rules", "matches"),
    [
        ("code=200", True),
        ("header.httpCode=200", True),
        ("code != 200", False),
        ("header.x-left=0", True),
        ("header.X-Other exists", False),
        ("body.text=NO AUTH&&body.n=50021", True),
        ("text=NO AUTH && n=1", False),
        ("// a comment\nn=1\nn=50021", True),
        (["n=1", "ok=true"], True),
        ("n=[50000,50021]", True),
        ("n=[50022,]", False),
        ("n=[,60000]", True),
        ("text=[1,2]", False),
        ("text=regex('NO')", False),
        ("text=regex('$/[A-Z ]{7}/$') && code=200", True),
        ("text!=regex('.*AUTH')", False),
        ("list[*].c=regex('b&&c')", True),
        ("none exists", False),
        ("none=null", True),
        ("absent!=1", False),
    ],
)
def test_rules_match_as_documented(api, desk, rules, matches):
    api.serve(Reply(BODY, headers={"X-Left": 0}))
    desk.define(rows="data", fail_when=rules)

    error = desk.sync(raise_on_failure=False).error

    assert (error and error.code) == ("rule-matched" if matches else None)


def test_rules_are_tried_in_their_order(api, desk):
    api.serve_in_turn({"state": "busy"}, Reply({"state": "gone"}, 410))
    desk.define(retry_when="state=busy", empty_when=["state=busy", "code=410"], fail_when="state exists")

    receipt = desk.sync()

    assert (receipt.status, receipt.rows, receipt.retries) == ("succeeded", 0, 1)


@pytest.mark.parametrize("rule", ["empty_when", "stop_when"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_rule_on_the_body_does_not_take_an_outage_for_the_end(api, desk, rule, status):
    api.serve_in_turn(Reply({"state": "down"}, status), {"state": "ok", "data": records(1)})
    desk.define(rows="data", **{rule: "state!=ok"})

    assert desk.sync().rows == 1


def test_an_empty_value_may_stand_in_a_paths_query(api, desk):
    api.serve(records(1))
    desk.define(path="/items?a={{ '' }}&b={{ 'c&d' }}")

    desk.sync()

    assert api.seen[0].target == "/items?a=&b=c%26d"


def test_rules_see_into_xml(api, desk):
    api.serve(Reply("<r><fault><code>7</code></fault></r>", 500, {"Content-Type": "text/xml"}))
    desk.define(empty_when="fault.code=7")

    assert desk.sync().rows == 0


def test_date_macros_stand_in_params_and_headers_but_not_in_a_body(api, desk):
    api.serve(records(1))
    params = {
        "a": "$current_day",
        "b": "$start_of_month..$end_of_month",
        "c": "$d-3",
        "d": "$d-40T00:00",
        "e": "$tokenId",
    }
    desk.define(params=params, headers={"X-Day": "on $d-1"}, body={"query": "q($current_day: Date)"})

    desk.sync(as_of="2024-02-02")

    (seen,) = api.seen
    assert list(seen.query.values()) == [
        "2024-02-02",
        "2024-02-01..2024-02-29",
        "2024-01-30",
        "2023-12-24T00:00",
        "$tokenId",
    ]
    assert (seen.headers["X-Day"], seen.json) == ("on 2024-02-01", {"query": "q($current_day: Date)"})


def test_today_is_in_the_projects_zone(api, desk):
    api.serve(records(1))
    desk.define(params={"day": "$current_day"})
    for zone in ("Pacific/Kiritimati", "Pacific/Pago_Pago"):
        (desk.root / "tapwell.yaml").write_text(f"timezone: {zone}")
        before = datetime.now(UTC).astimezone(ZoneInfo(zone)).date()
        desk.sync()
        assert str(before) <= api.asked("day")[-1] <= str(datetime.now(ZoneInfo(zone)).date())


def test_paging_macros_stand_anywhere_in_a_request(api, desk):
    api.serve(lambda seen: records(5)[seen.json["from"] :][: int(seen.query["n"])])
    desk.define(path="/items?n={{$LIMIT}}", body='{"from": {{ $OFFSET }}}', paging={"type": "offset", "size": 2})
    assert desk.sync().rows == 5

    api.serve_pages([records(2), records(3, 2)])
    desk.define(params={"page": "{{$PAGE}}"}, paging={"type": "page"})
    assert desk.sync().rows == 3


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ('{"q": "{{ vars.x }}", "all": {{ vars.x | tojson }}}', r'{"q": "a\"<\n", "all": "a\"<\n"}'),
        ("<q>{{ vars.x }}</q>", "<q>a&quot;&lt;\n</q>"),
    ],
)
def test_a_value_stays_one_value_in_a_body_written_as_text(api, desk, body, sent):
    api.serve(records(1))
    desk.define({"vars": {"x": 'a"<\n'}}, body=body)

    desk.sync()

    assert api.seen[0].body.decode() == sent


def test_rate_limits_hold_across_a_sources_tables(api, desk):
    api.serve(records(1), "*")
    desk.define({"rate_limit": ["3/s", "100/min"]}, {name: {"path": [f"/{name}1", f"/{name}2"]} for name in "abcd"})

    desk.project.sync()

    times = sorted(seen.at for seen in api.seen)
    assert len(times) == 8
    assert min(later - earlier for earlier, later in zip(times, times[3:], strict=False)) >= 1


def test_it_slows_down_by_itself_when_throttled(api, desk):
    two_at_once = threading.BoundedSemaphore(2)

    def answer(seen):
        if not two_at_once.acquire(blocking=False):
            return Reply({}, 429)
        api.released.wait(0.01)
        two_at_once.release()
        return [{"id": seen.number("n")}]

    api.serve(answer)
    desk.define({"retry": {"attempts": 5, "max_wait": "50ms"}}, for_each=list(range(120)), params={"n": "{{ item }}"})

    receipt = desk.sync()

    assert (receipt.rows, 0 < receipt.retries < 100) == (120, True)
