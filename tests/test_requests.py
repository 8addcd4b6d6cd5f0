"""What is sent, what is retried, and what stays secret."""

import base64
import gzip
import json
import ssl
import time
import traceback
import zlib
from datetime import UTC, datetime
from email.utils import formatdate
from urllib.parse import quote

import pytest
import trustme
from harness import HANG_UP, Api, Reply, records

import tapwell

SECRET = 's3cr3t/+ ${{ x }}"é'
PATIENT = {"retry": {"attempts": 3, "max_wait": "1m"}}


def test_table_keys_default_to_the_sources_and_headers_and_params_merge(api, desk):
    api.serve(records(1), "/v1/items")
    desk.write("""
base_url: URL/v1/?version=2
vars: {org: 42}
headers: {X-Org: "org-{{ vars.org }}", X-Drop: a}
params: {zip: 007, rate: 1.10, since: 2024-01-01, drop: me, answer: no}
tables:
  items:
    path: items?fixed=a b
    headers: {x-drop: null}
    params: {drop: null, tag: [a, b&c], open: true}
""")

    desk.sync()

    (seen,) = api.seen
    assert seen.target == (
        "/v1/items?version=2&fixed=a%20b&zip=007&rate=1.10&since=2024-01-01&answer=no&tag=a&tag=b%26c&open=true"
    )
    assert (seen.headers["X-Org"], seen.headers["X-Drop"]) == ("org-42", None)


def test_a_json_body_keeps_the_types_of_whole_expressions(api, desk):
    api.serve(records(1))
    body = {"n": "{{ vars.n }}", "text": "n={{ vars.n }}", "items": "{{ vars.items }}", "day": "{{ today }}"}
    desk.define({"vars": {"n": 7, "items": ["007"]}}, method="post", body=body)

    day_before = datetime.now(UTC).date().isoformat()
    desk.sync()

    sent = api.seen[0].json
    assert day_before <= sent.pop("day") <= datetime.now(UTC).date().isoformat()
    assert (sent, api.seen[0].headers["Content-Type"]) == (
        {"n": 7, "text": "n=7", "items": ["007"]},
        "application/json",
    )


def test_a_form_body_carries_the_paging(api, desk):
    api.serve(lambda seen: records(2)[int(seen.form["from"]) :])
    desk.define(form={"q": "a&b=c"}, paging={"type": "offset", "param": "body.from"})

    desk.sync()

    assert (api.seen[0].method, api.seen[1].form) == ("POST", {"q": "a&b=c", "from": "2"})
    assert api.seen[0].headers["Content-Type"] == "application/x-www-form-urlencoded"


def test_a_value_stays_one_value_wherever_it_is_put(api, desk):
    value = '../a/b?c=d&{{ vars.x }}#"$token'
    api.serve(records(1), "*")
    desk.define(
        {"vars": {"x": "default", "below": "a/b"}},
        path="/{{ vars.below | path }}/{{ vars.x }}",
        params={"q": "{{ vars.x }}"},
        headers={"X-Q": "{{ vars.x }}"},
        body={"q": "<{{ vars.x }}>"},
    )

    desk.sync(vars={"x": value})

    (seen,) = api.seen
    assert seen.path == f"/a/b/{quote(value, safe='')}"
    assert (seen.query, seen.headers["X-Q"], seen.json) == ({"q": value}, value, {"q": f"<{value}>"})


@pytest.mark.parametrize(
    ("table", "value"), [({"headers": {"X": "{{ vars.x }}"}}, "a\r\nB: c"), ({"path": "/a/{{ vars.x }}"}, "")]
)
def test_a_value_that_cannot_stay_one_is_refused(api, desk, table, value):
    desk.define({"vars": {"x": value}}, **table)

    with pytest.raises(tapwell.DefinitionError):
        desk.sync()
    assert not api.seen


AUTHS = [
    ({"type": "bearer", "token": "{{ secret.key }}"}, lambda seen: seen.headers["Authorization"], "Bearer k-123"),
    (
        {"type": "basic", "username": "ann", "password": "{{ secret.key }}"},
        lambda seen: seen.headers["Authorization"],
        "Basic " + base64.b64encode(b"ann:k-123").decode(),
    ),
    (
        {"type": "api_key", "param": "header.X-Key", "value": "{{ secret.key }}"},
        lambda seen: seen.headers["X-Key"],
        "k-123",
    ),
    (
        {"type": "api_key", "param": "key", "value": "{{ secret.key }}"},
        lambda seen: seen.target.partition("key=")[2] or None,
        "k-123",
    ),
]


@pytest.mark.parametrize(("auth", "read", "expected"), AUTHS)
@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("by", ["link", "redirect"])
def test_credentials_go_to_the_source_and_to_allowed_hosts_only(
    api, other_api, desk, monkeypatch, auth, read, expected, allowed, by
):
    def point_elsewhere(seen):
        url = f"{other_api.url}{seen.target}"
        if by == "link":
            return Reply(records(1), headers={"Link": f"<{url}>; rel=next"})
        return Reply(status=302, headers={"Location": url})

    monkeypatch.setenv("TAPWELL_SECRET_KEY", "k-123")
    api.serve(point_elsewhere)
    other_api.serve(records(2, 1))
    source = {"auth": auth, "allowed_hosts": [other_api.host] if allowed else []}
    desk.define(source, headers={"X-Tenant": "ours"}, paging={"type": "link"})

    desk.sync()

    (elsewhere,) = other_api.seen
    assert read(api.seen[0]) == expected
    assert (read(elsewhere), elsewhere.headers["X-Tenant"]) == ((expected, "ours") if allowed else (None, None))


def test_a_body_with_a_secret_is_not_redirected_to_another_host(api, other_api, desk, monkeypatch):
    monkeypatch.setenv("TAPWELL_SECRET_KEY", SECRET)
    api.serve(Reply(status=307, headers={"Location": f"{other_api.url}/items"}))
    desk.define(body={"key": "{{ secret.key }}"})

    assert (desk.failure().code, other_api.seen) == ("host-not-allowed", [])


def test_a_secret_is_masked_when_it_is_trimmed_or_part_of_a_path(api, desk, monkeypatch):
    monkeypatch.setenv("TAPWELL_SECRET_KEY", "s3cr3t é+/== ")
    api.serve(Reply({"error": "s3cr3t é+/== is wrong"}, 401), "*")
    desk.define(path="/{{ secret.key | path }}/x")

    assert "s3cr3t" not in desk.failure().cause


def test_a_secret_parameter_is_added_to_a_link_that_lacks_it(api, desk, monkeypatch):
    monkeypatch.setenv("TAPWELL_SECRET_KEY", "k-123")
    api.serve_in_turn(Reply(records(1), headers={"Link": "<?p=2>; rel=next"}), records(2, 1))
    desk.define(params={"key": "{{ secret.key }}"}, paging="link")

    desk.sync()

    assert api.seen[1].target == "/items?p=2&key=k-123"


@pytest.mark.parametrize("location", ["/items", "http://[bad", "file:///etc/hostname"])
def test_a_redirect_that_leads_nowhere_fails(api, desk, location):
    api.serve(Reply(status=302, headers={"Location": location}))
    desk.define()

    assert desk.failure().code == "link-invalid"


@pytest.mark.parametrize("last", ["refusal", "outage", "error body", "hang-up"])
def test_a_secret_is_masked_everywhere(api, desk, monkeypatch, last):
    def answer(seen):
        echo = {"error": f"bad {SECRET} in {seen.target}", "header": seen.headers["Authorization"]}
        if "p" not in seen.query:
            return Reply(records(1), headers={"Link": f"<{seen.target}&p=2>; rel=next"})
        return {"refusal": Reply(echo, 401), "outage": Reply(echo, 503), "hang-up": HANG_UP}.get(
            last, {"error": echo["error"]}
        )

    monkeypatch.setenv("TAPWELL_SECRET_KEY", SECRET)
    api.serve(answer)
    auth = {"type": "basic", "username": "ann", "password": "{{ secret.key }}"}
    desk.define({"auth": auth}, params={"key": "{{ secret.key }}", "up": "{{ secret.key | upper }}"}, paging="link")

    synced = desk.cli("sync", "--json")
    with pytest.raises(tapwell.SourceError) as raised:
        desk.sync()
    told = synced.out + synced.err + desk.cli("runs", "--json").out + "".join(traceback.format_exception(raised.value))

    assert "***" in synced.json[0]["error"]["cause"]
    for form in ("s3cr3t", "S3CR3T", base64.b64encode(f"ann:{SECRET}".encode()).decode()[:16]):
        assert (form in told, desk.files_holding(form)) == (False, [])


@pytest.mark.parametrize("failure", [Reply({}, 500), Reply({}, 503), Reply({}, 429), Reply({}, 408), HANG_UP])
def test_passing_failures_are_retried_and_counted(api, desk, failure):
    api.serve_in_turn(failure, failure, records(1))
    desk.define(method="POST")

    receipt = desk.sync()

    assert (receipt.rows, receipt.requests, receipt.retries) == (1, 3, 2)


def test_retries_end(api, desk):
    api.serve(Reply({"message": "down"}, 502))
    desk.define()

    with pytest.raises(tapwell.SourceUnavailable, match=r"502.*down.*tried 3 times") as raised:
        desk.sync()
    assert (len(api.seen), raised.value.receipts[0].status) == (3, "failed")


@pytest.mark.parametrize(
    "refusal",
    [
        Reply({}, 400),
        Reply({}, 401),
        Reply({}, 404),
        Reply({}, 403, {"X-RateLimit-Reset": 9, "X-RateLimit-Remaining": 50}),
    ],
)
def test_a_refusal_is_not_retried(api, desk, refusal):
    api.serve(refusal)
    desk.define()

    assert str(refusal.status) in desk.failure().cause
    assert len(api.seen) == 1


@pytest.mark.parametrize(
    ("status", "headers", "least_seconds"),
    [
        (429, lambda: {"Retry-After": "1"}, 1),
        (503, lambda: {"Retry-After": "0.7"}, 0.7),
        (429, lambda: {"Retry-After": formatdate(time.time() + 2, usegmt=True)}, 0.9),
        (429, lambda: {"Retry-After": formatdate(1e9 + 1, usegmt=True), "Date": formatdate(1e9, usegmt=True)}, 1),
        (429, lambda: {"Retry-After": "soon"}, 0.25),
        (403, lambda: {"X-RateLimit-Reset": int(time.time() + 2)}, 0.9),
        (403, lambda: {"Retry-After": "0.7"}, 0.7),
        (429, lambda: {"RateLimit-Reset": "1"}, 1),
    ],
)
def test_it_waits_as_told_and_says_so(api, desk, status, headers, least_seconds):
    api.serve(lambda _: records(1) if len(api.seen) > 1 else Reply({}, status, headers()))
    desk.define(PATIENT)
    messages = []

    desk.sync(watch=lambda _, message: messages.append(message))

    assert api.seen[1].at - api.seen[0].at >= least_seconds
    assert [message for message in messages if message and message.startswith("Waiting")]


def test_a_wait_holds_for_all_of_a_sources_requests(api, desk):
    api.serve_in_turn(Reply({}, 429, {"Retry-After": "0.6"}), records(1), path="*")
    desk.define(PATIENT | {"concurrency": 1}, {"a": {"path": "/a"}, "b": {"path": "/b"}})

    desk.project.sync()

    assert min(seen.at for seen in api.seen[1:]) - api.seen[0].at >= 0.6


def test_a_wait_past_max_wait_fails_at_once(api, desk):
    api.serve(Reply({}, 429, {"Retry-After": "3600"}))
    desk.define(PATIENT)

    error = desk.failure()

    assert (error.code, "3600 s" in error.cause, len(api.seen)) == ("throttled", True, 1)


def test_a_silent_server_times_out(api, desk):
    api.serve(lambda _: api.hang())
    desk.define(timeout="100ms")

    assert desk.failure().code == "timeout"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_responses_are_read(api, desk, encoding, compress):
    api.serve(Reply(compress(json.dumps(records(3)).encode()), headers={"Content-Encoding": encoding}))
    desk.define()

    assert desk.sync().rows == 3
    assert encoding in api.seen[0].headers["Accept-Encoding"]


@pytest.mark.parametrize("packed", [True, False])
def test_a_response_past_the_size_limit_is_refused(api, desk, packed):
    packer = zlib.compressobj(1, wbits=31)
    bomb = b"".join(packer.compress(b" " * 2**20) for _ in range(300 * packed)) + packer.flush()
    api.serve(Reply(bomb, headers={"Content-Encoding": "gzip"} if packed else {"Content-Length": 2**40}))
    desk.define()

    error = desk.failure()

    assert (error.code, "256 MB" in error.cause, len(api.seen)) == ("response-too-large", True, 1)


@pytest.mark.parametrize("levels", [250, 100_000])
@pytest.mark.parametrize("pattern", ['{"data": [{"a": %s}]}', '{"data": [], "meta": %s}'])
@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a":', "}")])
def test_a_response_past_the_nesting_limit_is_refused(api, desk, levels, pattern, start, end):
    api.serve(pattern % (start * levels + "1" + end * levels))
    desk.define(rows="data")

    error = desk.failure()

    assert (error.code, "200 levels" in error.cause) == ("response-too-deep", True)


def test_deep_objects_within_the_limit_end_in_a_json_column(desk):
    desk.load('{"a":' * 150 + '"[[["' + "}" * 150)

    assert desk.rows() == [{"__".join("a" * 16): '{"a":' * 134 + '"[[["' + "}" * 134}]


def test_the_proxy_variables_are_used(api, other_api, desk, monkeypatch):
    api.serve(records(1))
    other_api.serve(records(2))
    desk.define()

    monkeypatch.setenv("HTTP_PROXY", other_api.url.replace("//", "//ann:pw1@"))
    assert desk.sync().rows == 2
    assert other_api.seen[0].target == f"{api.url}/items"
    assert other_api.seen[0].headers["Proxy-Authorization"] == "Basic YW5uOnB3MQ=="

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert desk.sync().rows == 1


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority_is_trusted_only_when_named(desk, tmp_path, monkeypatch, request, variable):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = Api(tls=context)
    request.addfinalizer(secure.close)
    secure.serve(records(1))
    desk.define({"base_url": secure.url})
    assert desk.failure().code == "tls-failed"

    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    assert desk.sync().rows == 1
