"""OAuth2 against a provider that we did not write."""

import json
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from harness import finish


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect_uri = f"http://127.0.0.1:{free.getsockname()[1]}/callback"
    script = Path(__file__).with_name("oauth_provider.py")
    command = [sys.executable, script, tmp_path_factory.mktemp("provider"), redirect_uri]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{int(process.stdout.readline())}", redirect_uri=redirect_uri)
        finally:
            process.kill()


def define(desk, provider, grant, **more):
    auth = {"type": "oauth2", "grant": grant, "client_id": grant.replace("_", "-"), "client_secret": "app s3cret"}
    auth |= {"token_url": "/o/token/", "authorize_url": "/o/authorize/", "redirect_uri": provider.redirect_uri}
    desk.define({"base_url": provider.url, "auth": auth | {"scopes": ["read"]} | more})


def expire(provider):
    with urlopen(f"{provider.url}/expire") as response:
        return json.load(response)["refresh_tokens"]


def redirect_of(url):
    """What a browser on another machine would be left showing."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    connection.request("GET", f"{parts.path}?{parts.query}")
    location = connection.getresponse().headers["Location"]
    connection.close()
    return location


@pytest.mark.parametrize("client_auth", ["body", "basic"])
def test_client_credentials(desk, provider, client_auth):
    define(desk, provider, "client_credentials", client_auth=client_auth)

    assert desk.sync().requests == 2
    assert desk.sync().requests == 1
    expire(provider)
    assert (desk.sync().requests, desk.ids()) == (3, [1])


@pytest.mark.parametrize("browser", ["here", "elsewhere"])
def test_login_then_rotating_refresh_tokens(desk, provider, browser):
    define(desk, provider, "authorization_code")
    error = desk.failure()
    assert (error.code, error.mend) == ("sign-in-needed", "Run `tapwell login api`.")

    process = desk.start("login", "api", "--no-browser")
    url = process.stdout.readline().strip()
    if browser == "here":
        with pytest.raises(HTTPError, match="400"):
            urlopen(f"{provider.redirect_uri}?code=forged&state=guess")
        urlopen(url).close()
        process.wait(60)  # It must end while stdin is still open, as a terminal is.
    assert finish(process, stdin="" if browser == "here" else f"{redirect_of(url)}\n").status == 0

    before = expire(provider)
    for verb in (desk.project.check, desk.project.sync, desk.project.sync):
        assert [(receipt.status, receipt.requests) for receipt in verb()] == [("succeeded", 3)]
        after = expire(provider)
    assert after - before == 3


def test_an_answer_to_another_login_is_refused(desk, provider):
    define(desk, provider, "authorization_code")

    result = desk.cli("login", "api", "--no-browser", stdin=f"{redirect_of(desk.project.login('api').url)}\n")

    assert (result.status, "`state`" in result.err) == (1, True)
