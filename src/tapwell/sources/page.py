"""One response, split into its rows and the envelope around them."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Raw

from tapwell.core.errors import KeyPath, SourceError
from tapwell.core.places import MISSING, Path, ResponsePlace, spell_in_body
from tapwell.records.document import Document, first_byte, to_python
from tapwell.sources.response import Response

_ROOT = Path.parse(".")
_NO_ERROR = ("", "ok", "none", "success", "false", "0", "null")
# An object with no other keys than these reports an error, even where the root object is expected to be a row.
_ERROR_WORDS = {"error", "errors", "message", "code", "status", "ok", "success", "detail", "error_description", "data"}
_SMALL_BYTES = 65536


@dataclass
class Page:
    response: Response
    document: Document
    rows: list[Raw]
    is_list: bool = True
    # Set where the rows' place is absent. Some APIs leave out an empty list, so the paging gets to judge.
    absence: SourceError | None = None

    def value(self, place: ResponsePlace) -> Any:
        """The value at a place, or None."""
        if place.area == "header":
            return self.response.headers.get(place.path.text)
        if place.area == "last" and not self.rows:
            return None
        found = self.document.value(place.path, self.rows[-1] if place.area == "last" else None)
        return None if found is MISSING else found

    @cached_property
    def digest(self) -> str:
        ends = hashlib.blake2b(b"".join(self.rows[:1] + self.rows[-1:]), digest_size=8).hexdigest()
        return f"{ends}{zlib.crc32(b','.join(self.rows)):x}"

    def envelope(self) -> Iterator[tuple[KeyPath, Raw]]:
        """The values beside the rows, the shallowest first. Only a root list that is not the rows is entered."""
        level: list[tuple[KeyPath, Raw]] = [((), self.document.root)]
        if isinstance(items := self.document.open(self.document.root), list) and items is not self.rows:
            level = [((index,), raw) for index, raw in enumerate(items[:3]) if raw not in self.rows[:3]]
        for _ in range(5):
            objects = [(keys, self.document.open(raw)) for keys, raw in level if first_byte(raw) == b"{"]
            level = [((*keys, key), raw) for keys, members in objects for key, raw in members.items()]
            yield from level


def read_page(response: Response, rows_at: ResponsePlace | None) -> Page:
    if response.status == 204:
        return Page(response, Document(b"null"), [])
    page = Page(response, response.document, [])
    path = rows_at.path if rows_at else _ROOT
    try:
        _refuse_error_body(page, path)
        found = path.find_all(page.document.root, page.document.open)
        insides = [MISSING if raw is MISSING else page.document.open(raw) for raw in found]
    except UnicodeDecodeError as error:
        cause = f"{response.summary} with text that is not UTF-8, and named no other charset."
        raise SourceError(
            "response-invalid", cause, "Ask the API for UTF-8, with an `Accept-Charset` header."
        ) from error
    if None in path.steps:
        _gather(page, path, found, insides)
    elif isinstance(insides[0], list):
        page.rows = insides[0]
    elif isinstance(insides[0], dict):
        if rows_at is None and _lists(page):
            cause = "The response is an object with a list in it, and `rows` does not say which holds the rows."
            raise SourceError("rows-not-found", cause, f'{_propose_rows(page)} For one row, write `rows: "."`.')
        page.rows, page.is_list = [found[0]] if insides[0] else [], not insides[0]
    elif insides[0] is MISSING:
        page.absence = _no_rows(page, path, "no such field")
    elif insides[0] is not None:
        raise _no_rows(page, path, "a plain value there")
    page.document.check_envelope_nesting()
    return page


def _gather(page: Page, path: Path, found: list[Any], insides: list[Any]) -> None:
    """Through a [*], each match is a row, and a match that is a list gives its items."""
    for raw, inside in zip(found, insides, strict=True):
        if isinstance(inside, list):
            page.rows += inside
        elif inside is not MISSING and inside is not None:
            page.rows.append(raw)
    if any(inside is MISSING for inside in insides) and not any(isinstance(inside, list) for inside in insides):
        page.absence = _no_rows(page, path, "no such field in some of its items" if page.rows else "no such field")
        if page.rows:
            raise page.absence


def _lists(page: Page) -> list[KeyPath]:
    """Where the envelope has lists, the largest first."""
    lists = [(len(raw), keys) for keys, raw in page.envelope() if first_byte(raw) == b"["]
    return [keys for _, keys in sorted(lists, key=lambda entry: -entry[0])]


def _propose_rows(page: Page) -> str:
    inside = page.document.open(page.document.root)
    if isinstance(inside, list):
        return 'The response itself is a list. Try `rows: "."`.'
    if lists := _lists(page):
        place = spell_in_body(lists[0])
        return f"There is a list at `{place}`. Try `rows: {place}`."
    names = page.response.quote(", ".join(inside)) if isinstance(inside, dict) else ""
    return f"It holds no list, and its fields are: {names or 'none'}. Check `path` and `rows`."


def _no_rows(page: Page, path: Path, found: str) -> SourceError:
    cause = f"The rows are expected at `{path.text}`, but {page.response.summary} with {found}."
    return SourceError("rows-not-found", cause, _propose_rows(page))


def _refuse_error_body(page: Page, rows_at: Path) -> None:
    members = page.document.open(page.document.root)
    if not isinstance(members, dict) or (not rows_at.steps and not members.keys() <= _ERROR_WORDS):
        return
    for name in ("errors", "error", "ok", "success", "status"):
        if name in members and rows_at.names[:1] != (name,) and _reports_error(name, members[name]):
            said = [
                f"{key}: {bytes(raw).decode(errors='replace')}"
                for key, raw in members.items()
                if key in _ERROR_WORDS - {"data"}
            ]
            raise SourceError(
                "error-body",
                f"{page.response.summary}, but its body reports an error: {page.response.quote(', '.join(said))}.",
                "Mend what the API names, and run again.",
            )


def _reports_error(name: str, raw: Raw) -> bool:
    value = to_python(raw) if len(raw) < _SMALL_BYTES else [raw]
    if name in ("ok", "success"):
        return value is False
    if name == "status":
        return isinstance(value, str) and value.lower() in ("error", "fail", "failed", "failure")
    if isinstance(value, str):
        return value.lower() not in _NO_ERROR
    if isinstance(value, dict):
        return any(member and str(member).lower() not in _NO_ERROR for member in value.values())
    return value is True or (isinstance(value, list) and bool(value))
