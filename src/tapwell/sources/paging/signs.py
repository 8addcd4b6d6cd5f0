"""Signs in a response that another page follows, for where the definition expects none."""

import re
from dataclasses import dataclass
from typing import Any

from tapwell.core.errors import KeyPath
from tapwell.core.places import spell_in_body
from tapwell.records.document import first_byte, to_python
from tapwell.records.names import letters_of
from tapwell.sources.page import Page

_NEXT = re.compile(
    r"(odata)?next(page|records)?(token|cursor|link|url|uri|offset|key|marker)?|(end|after)(cursor|url)|after|continuation(token)?|scrollid"
)
_MORE = re.compile(r"has(more|next)(page|pages|items|results)?|more(records|results|itemsincollection)?|truncated")
_LAST = re.compile(r"is(last|lastpage)|last|lastpage|endofstream|done")
_TOTAL = re.compile(r"(odata)?count|total(count|size|results|elements|items|records|entries|rows)?")
_TOTAL_PAGES = re.compile(r"totalpages|pagecount|pages|lastpage|numpages")
_NEXT_HEADERS = ("X-Next-Page", "X-Next-Cursor", "X-Next")
_TOTAL_HEADERS = ("X-Total-Count", "X-Total", "X-WP-Total")


@dataclass(frozen=True)
class Sign:
    found: str
    paging: str


def as_flag(value: Any) -> bool | None:
    return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}.get(str(value).lower())


def as_count(value: Any) -> int | None:
    """Also reads `Content-Range: items 0-24/3573`."""
    match = re.fullmatch(r"(?:[\w *-]*/)?\s*([0-9]{1,18})(?:\.0+)?\s*", str(value))
    return int(match[1]) if match else None


def _plain_values(page: Page) -> dict[KeyPath, Any]:
    if not page.is_list:  # The fields of a lone record say nothing about paging.
        return {}
    return {keys: to_python(raw) for keys, raw in page.envelope() if first_byte(raw) not in b"[{" and len(raw) < 16384}


def sign_of_next_page(page: Page, *, by_totals: bool = True) -> Sign | None:
    if page.response.next_link():
        return Sign("a `Link` header with a next page", "{type: link}")
    values = _plain_values(page)
    flags = {keys: as_flag(value) for keys, value in values.items() if _MORE.fullmatch(letters_of(keys[-1]))}
    says_last = any(value is True and _LAST.fullmatch(letters_of(keys[-1])) for keys, value in values.items())
    if says_last or False in flags.values():
        return None
    more = next((f", has_more: {_quoted(spell_in_body(keys))}" for keys, flag in flags.items() if flag), "")
    pointers = {spell_in_body(keys): value for keys, value in values.items() if _is_pointer(keys, value)}
    pointers |= {f"header.{name}": page.response.headers.get(name) for name in _NEXT_HEADERS}
    for place, value in sorted(pointers.items(), key=lambda entry: not _is_link(entry[1])):
        if value:
            kind = "link" if _is_link(value) else "cursor, param: NAME"
            return Sign(f"a next page at `{place}`", f"{{type: {kind}, next: {_quoted(place)}{more}}}")
    if more:
        return Sign("that it has more rows", f"{{type: page, param: page{more}}}")
    return _sign_in_totals(page, values) if by_totals else None


def _sign_in_totals(page: Page, values: dict[KeyPath, Any]) -> Sign | None:
    totals = {spell_in_body(keys): value for keys, value in values.items() if _is_total(keys)}
    totals |= {f"header.{name}": page.response.headers.get(name) for name in _TOTAL_HEADERS}
    for place, value in sorted(totals.items(), key=lambda entry: -(as_count(entry[1]) or 0)):
        if page.count and (total := as_count(value) or 0) > page.count:
            found = f"a total of {total:,} at `{place}`, with {page.count:,} rows"
            return Sign(found, f"{{type: offset, param: offset, total: {_quoted(place)}}}")
    for keys, value in values.items():
        if _TOTAL_PAGES.fullmatch(letters_of(keys[-1])) and (as_count(value) or 0) > 1:
            place = spell_in_body(keys)
            return Sign(f"{value} pages at `{place}`", f"{{type: page, param: page, total_pages: {_quoted(place)}}}")
    return None


def _is_pointer(keys: KeyPath, value: Any) -> bool:
    words = [letters_of(key) for key in keys]
    is_named = _NEXT.fullmatch(words[-1]) or (
        words[-1] in ("href", "url", "uri", "offset") and "next" in "".join(words)
    )
    # Airtable's `offset` is a cursor. A number under that name only echoes the request.
    return bool(is_named or (words[-1] in ("offset", "cursor") and isinstance(value, str) and value != "0"))


def _is_total(keys: KeyPath) -> bool:
    return bool(_TOTAL.fullmatch(letters_of(keys[-1]))) or keys[-2:] == ("total", "value")


def _is_link(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://", "/", "?"))


def _quoted(place: str) -> str:
    return place if re.fullmatch(r"[\w.-]+", place) else "'{}'".format(place.replace("'", "''"))
