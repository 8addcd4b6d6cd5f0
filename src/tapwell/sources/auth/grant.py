"""What signing in gives, and what a kind of sign-in must do."""

import base64
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tapwell.core.errors import SourceError
from tapwell.core.places import RequestPlace, spell
from tapwell.core.rules import Rules
from tapwell.core.secrets import Mask
from tapwell.core.templates import to_text
from tapwell.core.times import is_number
from tapwell.records.names import letters_of
from tapwell.sources.request import Request
from tapwell.sources.response import Response

AUTHORIZATION = RequestPlace.parse("header.Authorization")
_RENEW_AHEAD_SECONDS = 60

# Given the name of one of a kind's settings, returns its value with the templates filled in.
Fill = Callable[[str], Any]
# Sends a sign-in's request with the source's timeouts, retries and pace. Any answer that is not retried comes back.
Send = Callable[[Request], Awaitable[Response]]


class Grant(msgspec.Struct, frozen=True):
    token: str
    renew_at: float | None = None
    refresh_token: str | None = None
    fields: dict[str, Any] = msgspec.field(default_factory=dict)

    def __repr__(self) -> str:
        return "Grant(***)"

    @property
    def is_due(self) -> bool:
        return self.renew_at is not None and time.time() >= self.renew_at

    def tell(self, mask: Mask) -> None:
        mask.add_credential(self.token)
        mask.add_credential(self.refresh_token or "")
        mask_tokens(self.fields, mask)


@dataclass(frozen=True)
class Placement:
    """Where the token goes when the request does not say."""

    place: RequestPlace = AUTHORIZATION
    prefix: str = "Bearer "


@dataclass(frozen=True)
class Fixed:
    grant: Grant
    placement: Placement

    @property
    def identity(self) -> str:
        return self.grant.token


class Obtain(Protocol):
    def __call__(self, send: Send, old: Grant | None, keep: Callable[[Grant], None]) -> Awaitable[Grant]:
        """`keep` saves a grant at once, for one that holds something which must not be lost."""


@dataclass(frozen=True)
class Renewing:
    # Grants are kept in the vault under this, so a changed credential never meets the old one's token.
    identity: str
    obtain: Obtain
    expired_when: Rules
    placement: Placement = Placement()

    def has_expired(self, response: Response) -> bool:
        return response.status == 401 or self.expired_when.match(response.lookup) is not None


SignIn = Fixed | Renewing


def leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from leaves(member, (*keys, key))
    elif isinstance(value, list) and len(value) == 1:
        yield from leaves(value[0], keys)
    else:
        yield keys, value


def _token_fields(fields: Any) -> dict[tuple[str, ...], str]:
    return {
        keys: value
        for keys, value in leaves(fields)
        if keys and isinstance(value, str) and value and re.search("token(?!type|expir|url)", letters_of(keys[-1]))
    }


def mask_tokens(fields: Any, mask: Mask) -> None:
    for keys, value in leaves(fields):
        if keys and isinstance(value, str) and names_a_credential(keys[-1]):
            # An account's or a project's key may rightly be in the data.
            (mask.add if letters_of(keys[-1]).endswith(("key", "ticket")) else mask.add_credential)(value)


def names_a_credential(name: str) -> bool:
    return (
        re.search(
            "token(?!type|expir|url)|secret|passw|session(id)?$|^sid$|ticket$|key$|authorization", letters_of(name)
        )
        is not None
    )


def find_token(fields: Any, old_token: str | None) -> str:
    """`access_token`, else the one name that holds `token`, else the one whose value is most like the old token."""
    named = _token_fields(fields)
    candidates = {keys: value for keys, value in named.items() if letters_of(keys[-1]) == "accesstoken"}
    candidates = candidates or {keys: value for keys, value in named.items() if "refresh" not in letters_of(keys[-1])}
    values = sorted(set(candidates.values()), key=lambda value: _distance(value, old_token or value))
    if len(values) == 1 or (values and old_token and _distance(values[0], old_token) < _distance(values[1], old_token)):
        return values[0]
    places = [spell(keys) for keys in candidates] or [spell(keys) for keys, _ in leaves(fields) if keys]
    found = "several fields that may be the token" if candidates else "no field named like a token"
    raise SourceError(
        "token-not-found",
        f"The sign-in's answer has {found}. The candidates are: {', '.join(places[:30]) or 'none'}.",
        "If the sign-in worked, name the token's place with `token` in `auth`.",
    )


def _distance(one: str, other: str) -> tuple[int, int]:
    marks = [set(re.sub("[A-Za-z0-9]", "", text)) for text in (one, other)]
    return len(marks[0] ^ marks[1]), abs(len(one) - len(other))


def renewal_time(token: str, fields: Any, default_seconds: float | None) -> float | None:
    """A little before the end that the answer states, or that a JWT carries."""
    stated = (to_text(value) for keys, value in leaves(fields) if keys and letters_of(keys[-1]) == "expiresin")
    lifetime = next((float(text) for text in stated if is_number(text)), None) or default_seconds or _jwt_life(token)
    if not lifetime or lifetime < 0:
        return None
    return time.time() + lifetime - min(_RENEW_AHEAD_SECONDS, lifetime / 4)


def _jwt_life(token: str) -> float | None:
    try:
        return float(msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]) - time.time()
    except (IndexError, KeyError, TypeError, ValueError, msgspec.DecodeError):
        return None
