"""Each example, against a local imitation of its vendor's API. Only the vendor's address is changed."""

import base64
import re
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from harness import Reply

EXAMPLES = Path(__file__).parent.parent / "examples" / "sources"
START = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp())


def iso(number):
    return f"{datetime.fromtimestamp(START + number * 3600, UTC):%Y-%m-%dT%H:%M:%SZ}"


@pytest.fixture
def sync(request, desk, monkeypatch):
    """Syncs the example that the test is named for, twice, and gives the second run's receipts."""
    text = (EXAMPLES / f"{request.node.name.removeprefix('test_')}.yaml").read_text()
    assert "Not tried against the live service" in text
    for name in re.findall(r"secret\.(\w+)", text):
        monkeypatch.setenv(f"TAPWELL_SECRET_{name.upper()}", f"the-{name}")
    desk.write(re.sub(r"https://(?:\{\{.*?\}\}|[\w.-])+", "URL", text))
    return lambda: desk.project.sync() and desk.project.sync()


def guarded(header, value, answer):
    return lambda seen: answer(seen) if seen.headers[header] == value else Reply({}, 401)


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


def test_github(api, desk, sync):
    issues = [
        {"id": n, "number": n, "updated_at": iso(n), "comments": int(n == 7), "labels": [{"name": "bug"}]}
        for n in range(150)
    ]
    issues[3]["pull_request"] = {"url": "/pulls/3"}

    def list_issues(seen):
        rows, page = [row for row in issues if row["updated_at"] >= seen.query.get("since", "")], seen.number("page", 1)
        link = {"Link": f'<{api.url}{seen.target}&page={page + 1}>; rel="next"'} if len(rows) > page * 100 else {}
        return Reply(rows[page * 100 - 100 :][:100], headers=link)

    api.serve(guarded("Authorization", "Bearer the-github_token", list_issues), "/repos/octocat/hello-world/issues")
    api.serve([{"id": 1, "body": "hi"}], "/repos/octocat/hello-world/issues/7/comments")

    assert [receipt.requests for receipt in sync()] == [1, 0]
    assert [len(desk.rows(table)) for table in ("issues", "issues__labels", "comments")] == [149, 149, 1]


def test_stripe(api, desk, sync):
    def list_objects(seen):
        rows = [
            {"id": f"x_{n}", "created": START + n * 3600, "metadata": {}, "data": {"n": n}} for n in range(129, -1, -1)
        ]
        rows = [row for row in rows if row["created"] >= seen.number("created[gte]")]
        start = next((n + 1 for n, row in enumerate(rows) if row["id"] == seen.query.get("starting_after")), 0)
        return {"object": "list", "url": seen.path, "data": rows[start:][:100], "has_more": len(rows) > start + 100}

    api.serve(guarded("Authorization", "Bearer the-stripe_key", list_objects), "*")

    assert [receipt.rows for receipt in sync()] == [130, 1]
    assert min(desk.column("created", "events")) == datetime.fromisoformat(iso(0))


def test_jira(api, desk, sync):
    def search(seen):
        since = re.fullmatch(r'updated >= "(.{10}) (.{5})" order by created', seen.query["jql"]).expand(r"\1T\2")
        rows = [
            {"id": str(n), "fields": {"updated": iso(n).replace("Z", ".000+0000")}}
            for n in range(60)
            if iso(n) >= since
        ]
        start = seen.number("nextPageToken")
        more = {"nextPageToken": str(start + 50)} if len(rows) > start + 50 else {}
        return {"issues": rows[start:][:50], "isLast": not more} | more

    api.serve(guarded("Authorization", basic("you@example.com:the-jira_token"), search), "/rest/api/3/search/jql")
    api.serve({"startAt": 0, "maxResults": 1000, "total": 1, "worklogs": [{"id": "1", "timeSpentSeconds": 60}]}, "*")

    assert [receipt.requests for receipt in sync()] == [1, 1]
    assert len(desk.rows("issues")) == len(desk.rows("worklogs")) == 60


def test_zendesk(api, desk, sync):
    tickets = [
        {"id": n, "generated_timestamp": START + n * 3600, "status": "open", "custom_fields": [{"id": 9}]}
        for n in range(5)
    ]
    tickets[1]["status"] = "deleted"

    def export(seen):
        rows = [
            row for row in tickets if row["generated_timestamp"] >= seen.number("start_time") + seen.number("cursor")
        ][:3]
        after = f"{api.url}{seen.path}?cursor={rows[-1]['generated_timestamp'] + 1}"
        return {"tickets": rows, "after_url": after, "end_of_stream": rows[-1] == tickets[-1]}

    credential = basic("you@example.com/token:the-zendesk_token")
    api.serve(guarded("Authorization", credential, export), "/api/v2/incremental/tickets/cursor.json")
    api.serve({"groups": [{"id": 1}], "meta": {"has_more": False}, "links": {"next": "/more"}}, "/api/v2/groups")

    assert [receipt.rows for receipt in sync()] == [1, 1]
    assert desk.query("select id from api.tickets where _deleted_at is not null") == [{"id": 1}]


def test_hubspot(api, desk, sync):
    now = int(datetime.now(UTC).timestamp())
    times = [now - 86400 * (1 + n) for n in range(3)] + [START - 9 * 365 * 86400 + 86400 * 9]
    counts = dict(zip(times, [2, 2, 1, 1], strict=True))

    def search(seen):
        (span,), after = seen.json["filterGroups"][0]["filters"], seen.json["after"]
        moments = [
            at for at, count in counts.items() for _ in range(count) if span["value"] <= at * 1000 <= span["highValue"]
        ]
        # The whole span claims more than a search can give.
        total = 10_001 if len(moments) == 6 else len(moments)
        rows = [
            {
                "id": f"{at}-{n - moments.index(at)}",
                "properties": {"lastmodifieddate": datetime.fromtimestamp(at, UTC).isoformat()},
            }
            for n, at in enumerate(moments)
        ]
        return {"total": total, "results": rows[after:][: seen.json["limit"]]}

    api.serve(guarded("Authorization", "Bearer the-hubspot_token", search), "/crm/v3/objects/contacts/search")

    assert ([receipt.rows for receipt in sync()], len(desk.rows("contacts"))) == ([2], 6)


def test_salesforce(api, other_api, desk, sync):
    def query(seen):
        if seen.path.endswith("-2000"):
            return {"totalSize": 3, "done": True, "records": records[2:]}
        rows = [row for row in records if row["SystemModstamp"] >= seen.query["q"].split(">= ")[1]]
        more = {"nextRecordsUrl": "/services/data/v60.0/query/01g-2000"} if len(rows) > 2 else {}
        return {"totalSize": len(rows), "done": not more, "records": rows[:2]} | more

    records = [
        {
            "attributes": {"type": "Account"},
            "Id": f"001{n}",
            "AnnualRevenue": 1.5e6,
            "IsDeleted": n == 1,
            "SystemModstamp": iso(n),
        }
        for n in range(3)
    ]
    api.serve(
        {"access_token": "00D!token", "instance_url": other_api.url, "token_type": "Bearer"}, "/services/oauth2/token"
    )
    other_api.serve(guarded("Authorization", "Bearer 00D!token", query), "*")

    assert ([receipt.requests for receipt in sync()], len(api.seen)) == ([1], 1)
    assert list(desk.types("accounts")) == ["id", "is_deleted", "system_modstamp", "annual_revenue", "_deleted_at"]
    assert desk.column("annual_revenue", "accounts") == [1_500_000] * 3


def test_shopify(api, desk, sync):
    def graphql(seen):
        if len(api.seen) == 2:
            return {"errors": [{"message": "Throttled", "extensions": {"code": "THROTTLED"}}]}
        variables, money = seen.json["variables"], {"shopMoney": {"amount": "19.90", "currencyCode": "EUR"}}
        rows = [{"id": f"gid://shopify/Order/{n}", "updatedAt": iso(n), "totalPriceSet": money} for n in range(120)]
        rows, start = (
            [row for row in rows if row["updatedAt"] >= variables["filter"].split("'")[1]],
            int(variables.get("after", 0)),
        )
        info = {"hasNextPage": len(rows) > start + 100, "endCursor": str(start + 100)}
        return {"data": {"orders": {"nodes": rows[start:][:100], "pageInfo": info}}, "extensions": {"cost": {}}}

    api.serve(guarded("X-Shopify-Access-Token", "the-shopify_token", graphql), "/admin/api/2026-07/graphql.json")

    assert [receipt.rows for receipt in sync()] == [1]
    assert desk.query("select sum(total) as total from api.orders") == [{"total": Decimal("19.9") * 120}]


def test_zoho_desk(api, desk, sync):
    issued = []

    def grant(seen):
        assert seen.form["refresh_token"] == "the-zoho_refresh_token"
        issued.append(f"token-{len(issued)}")
        return {"access_token": issued[-1], "expires_in": 3600}

    def listing(seen):
        has_expired = len(issued) == 1 and seen.number("from") > 0
        if has_expired or (seen.headers["Authorization"], seen.headers["orgId"]) != (
            f"Zoho-oauthtoken {issued[-1]}",
            "your-org-id",
        ):
            return Reply({"errorCode": "INVALID_OAUTH"}, 401)
        rows = [
            {"id": str(10**15 + n), "commentCount": str(int(n == 5))}
            for n in range(2 if "comments" in seen.path else 130)
        ]
        return {"data": page} if (page := rows[seen.number("from") :][:100]) else Reply(status=204)

    api.serve(grant, "/oauth/v2/token")
    api.serve(listing, "*")

    assert ([receipt.rows for receipt in sync()], len(issued)) == ([130, 2], 2)


def test_every_example_is_tested():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.yaml")} <= globals().keys()
