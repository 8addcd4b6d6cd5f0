"""Secrets at rest."""

import sqlite3
from contextlib import closing

import pytest
from harness import records

import tapwell


@pytest.fixture
def sent_token(api, desk):
    api.serve(records(1))
    desk.define({"auth": {"type": "bearer", "token": "{{ secret.desk_token }}"}})
    return lambda: desk.sync() and api.seen[-1].headers["Authorization"].removeprefix("Bearer ")


def test_a_secret_is_set_listed_used_and_removed(desk, sent_token):
    assert desk.cli("secret", "set", "desk_token", stdin="t0ken\r\n").status == 0

    assert (sent_token(), desk.files_holding("t0ken")) == ("t0ken", [])
    assert (desk.root / ".tapwell" / "vault.key").stat().st_mode & 0o777 == 0o600
    assert desk.cli("secret", "list", "--json").json == [{"name": "desk_token"}]

    assert desk.cli("secret", "remove", "desk_token").status == 0
    with pytest.raises(tapwell.DefinitionError, match="tapwell secret set desk_token"):
        sent_token()


@pytest.mark.parametrize(
    ("arguments", "stdin"), [(["set", "a"], ""), (["set", "a b"], "x"), (["remove", "a"], ""), (["remove"], "")]
)
def test_a_wrong_call_is_refused(desk, arguments, stdin):
    assert desk.cli("secret", *arguments, stdin=stdin).status == 2


def test_a_variable_comes_before_the_vault(desk, sent_token, monkeypatch):
    desk.project.secrets.set("desk_token", "from the vault")
    monkeypatch.setenv("TAPWELL_SECRET_DESK_TOKEN", "from the variable")

    assert sent_token() == "from the variable"


def test_the_key_may_be_a_variable_and_a_wrong_one_changes_nothing(desk, sent_token, monkeypatch):
    monkeypatch.setenv("TAPWELL_VAULT_KEY", "a phrase")
    desk.project.secrets.set("desk_token", "t0ken")

    for wrong in ("another", ""):
        monkeypatch.setenv("TAPWELL_VAULT_KEY", wrong)
        for call in (sent_token, lambda: desk.project.secrets.set("other", "x")):
            with pytest.raises(tapwell.DefinitionError, match="vault-locked"):
                call()

    monkeypatch.setenv("TAPWELL_VAULT_KEY", "a phrase")
    assert (sent_token(), (desk.root / ".tapwell" / "vault.key").exists()) == ("t0ken", False)


def test_the_key_file_may_move_into_the_variable(desk, sent_token, monkeypatch):
    desk.project.secrets.set("desk_token", "t0ken")
    monkeypatch.setenv("TAPWELL_VAULT_KEY", (desk.root / ".tapwell" / "vault.key").read_text())
    (desk.root / ".tapwell" / "vault.key").unlink()

    assert sent_token() == "t0ken"


def test_a_vault_whose_key_is_lost_can_be_started_afresh(desk, sent_token):
    desk.project.secrets.set("desk_token", "old")
    (desk.root / ".tapwell" / "vault.key").unlink()

    assert desk.cli("secret", "remove", "--all").status == 0
    desk.project.secrets.set("desk_token", "new")

    assert sent_token() == "new"


def test_a_store_from_a_newer_version_is_refused(desk):
    desk.project.runs()
    with closing(sqlite3.connect(desk.root / ".tapwell" / "store.sqlite", isolation_level=None)) as store:
        store.execute("insert into migrations values (999)")

    with pytest.raises(tapwell.DestinationError, match="format-too-new"):
        desk.project.runs()
