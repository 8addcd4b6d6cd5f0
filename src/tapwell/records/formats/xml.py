"""XML. Namespace prefixes are dropped, and entities are never resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.parsers import expat

import msgspec
from msgspec import Raw

from tapwell.core.errors import SourceError
from tapwell.core.places import Path
from tapwell.core.settings import Settings
from tapwell.records.document import MAX_NESTING, too_deep
from tapwell.records.formats.reading import MAX_RECORD_BYTES, PIECE_BYTES, Stream, Unreadable, too_long
from tapwell.records.names import snake_case
from tapwell.records.rows import Rows, Typing

_SCHEMA_INSTANCE = "http://www.w3.org/2001/XMLSchema-instance "


class Xml(Settings):
    """Elements and attributes become fields. An element that repeats becomes a list."""

    type: Literal["xml"]

    def read(self, stream: Stream, charset: str | None, rows_at: Path | None) -> Iterator[Rows]:
        reading = _Reading(rows_at)
        yield from _parse(stream, charset, reading)
        yield reading.finish()


def whole_xml(stream: Stream, charset: str | None) -> bytes:
    """A document as JSON, whose places may start at the root element or inside it."""
    reading = _Reading(None, has_rows=False)
    for _ in _parse(stream, charset, reading):
        pass
    return reading.envelope()


def _parse(stream: Stream, charset: str | None, reading: "_Reading") -> Iterator[Rows]:
    # RFC 7303 puts the response's charset before the document's own declaration.
    parser = expat.ParserCreate(charset, namespace_separator=" ")
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = reading.start, reading.end
    parser.CharacterDataHandler = reading.text
    parser.EntityDeclHandler = parser.SkippedEntityHandler = _refuse_entity
    rowless_bytes = 0
    try:
        data = stream.read(PIECE_BYTES)
        # PHP often puts a blank line before the declaration.
        data = data.lstrip() if data.lstrip().startswith(b"<?") else data
        while data:
            parser.Parse(data, False)
            rowless_bytes = 0 if reading.rows else rowless_bytes + len(data)
            if rowless_bytes > MAX_RECORD_BYTES:
                raise too_long()
            piece, data = reading.take(len(data)), stream.read(PIECE_BYTES)
            if piece.rows:
                yield piece
        parser.Parse(b"", True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise Unreadable(f"text that cannot be read as XML ({error})") from error


def _refuse_entity(name: str, *_: Any) -> None:
    cause = f"The XML declares or uses the entity `{name}`. Entities are never resolved."
    raise SourceError("response-invalid", cause, "Ask the API for XML without them, or remove them in a hook.")


@dataclass(slots=True)
class _Element:
    name: str
    attributes: dict[str, str]
    children: dict[str, list["_Element"]] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    is_row: bool = False
    holds_rows: bool = False

    def value(self) -> Any:
        text = "".join(self.text)
        if not self.children and not self.attributes:
            return text or None
        members: dict[str, Any] = {
            f"@{name}" if name in self.children else name: v for name, v in self.attributes.items()
        }
        for name, elements in self.children.items():
            only = elements[0]
            if len(elements) > 1:
                members[name] = [element.value() for element in elements]
            elif only.attributes and not only.children:
                # So the text stays in one column whether or not the element has attributes.
                members[name] = "".join(only.text) or None
                members |= {f"{name}__{attribute}": value for attribute, value in only.attributes.items()}
            else:
                members[name] = only.value()
        return members | {"#text": text} if text.strip() else members


class _Reading:
    def __init__(self, rows_at: Path | None, *, has_rows: bool = True) -> None:
        self._has_rows = has_rows
        self.rows: list[Raw] = []
        self._rows_at = rows_at
        self._wanted = None if rows_at is None else [snake_case(name.rpartition(":")[2]) for name in rows_at.names]
        self._open = [_Element("", {})]
        self._open_rows = 0
        self._row_places: dict[str, None] = {}
        self._has_place = False

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if len(self._open) > MAX_NESTING:
            raise too_deep()
        own = {key.rpartition(" ")[2]: value for key, value in attributes.items() if key != f"{_SCHEMA_INSTANCE}nil"}
        element, parent = _Element(name.rpartition(" ")[2], own), self._open[-1]
        if parent.is_row and not parent.children and self._is_list_of(parent, element):
            parent.is_row, parent.holds_rows, self._open_rows = False, True, 0
        self._open.append(element)
        if self._has_rows and not self._open_rows:
            element.is_row = parent.holds_rows or self._is_at_rows()
            self._open_rows += element.is_row

    def _is_list_of(self, parent: _Element, child: _Element) -> bool:
        """`<Employees>` around `<Employee>` is the list, not a row."""
        plural, name = parent.name.lower(), child.name.lower()
        return plural in (f"{name}s", f"{name}es", f"{name[:-1]}ies", f"{name}list") and self._wanted != []

    def _is_at_rows(self) -> bool:
        """A place may start at the root element or inside it."""
        if self._wanted is None:
            return len(self._open) == 3
        names = [snake_case(element.name) for element in self._open[1:]]
        return self._wanted in (names, names[1:])

    def text(self, data: str) -> None:
        if self._open_rows or not data.isspace():
            self._open[-1].text.append(data)

    def end(self, _: str) -> None:
        element = self._open.pop()
        value = element.value() if element.is_row else None
        self._open_rows -= element.is_row
        self._has_place |= element.is_row or element.holds_rows
        is_blank = value is None or (isinstance(value, str) and value.isspace())
        # With no `rows`, the root's plain children, such as a count, are the envelope.
        is_envelope = self._wanted is None and not self._open[-1].holds_rows and not isinstance(value, dict)
        if not element.is_row or is_blank or is_envelope:
            self._open[-1].children.setdefault(element.name, []).append(element)
            return
        self.rows.append(Raw(msgspec.json.encode(value)))
        self._row_places[".".join(each.name for each in (*self._open[2:], element))] = None
        if self._wanted is None and len(self._row_places) > 1:
            places = " and ".join(f"`{place}`" for place in self._row_places)
            cause = f"The XML has both {places}, and `rows` does not say which are the rows."
            raise SourceError(
                "rows-not-found", cause, f'Add `rows: {element.name}` or the like; `rows: "."` for one row.'
            )

    def take(self, size_bytes: int) -> Rows:
        rows, self.rows = self.rows, []
        return Rows(rows, size_bytes, Typing.XML)

    @property
    def _root(self) -> _Element:
        """What is left of it once the rows are taken out."""
        return next((elements[0] for elements in self._open[0].children.values()), _Element("", {}))

    def envelope(self) -> bytes:
        content = self._root.value()
        return msgspec.json.encode({self._root.name: content} | (content if isinstance(content, dict) else {}))

    def finish(self) -> Rows:
        root = self._root
        if root.name.lower() == "html":
            raise Unreadable("an HTML page")
        if self._wanted is None and not self._row_places and root.children and not _names_a_list(root):
            self.rows.append(Raw(msgspec.json.encode(root.value())))
        if self._wanted and not self._has_place and not self._is_empty_list(self._wanted):
            repeated = [
                (*names[1:], name) for names, e in _places(root) for name, c in e.children.items() if len(c) > 1
            ]
            holds = f"Its root `{root.name}` holds: {', '.join(root.children) or 'nothing'}."
            mend = f"Try `rows: {'.'.join(repeated[0])}`." if repeated else holds
            raise SourceError(
                "rows-not-found", f"The XML has no element at `{self._rows_at and self._rows_at.text}`.", mend
            )
        piece = self.take(0)
        piece.envelope = self.envelope()
        return piece

    def _is_empty_list(self, wanted: list[str]) -> bool:
        """A list with no items leaves only its holder, with nothing but plain values in it."""
        for names, element in _places(self._root):
            spelled = [snake_case(name) for name in names]
            if wanted[:-1] in (spelled, spelled[1:]):
                inside = [child for children in element.children.values() for child in children]
                has_error = any("error" in each.name.lower() for each in (element, *inside))
                return not has_error and not any(child.children or child.attributes for child in inside)
        return False


def _names_a_list(root: _Element) -> bool:
    """`<orders><count>0</count></orders>` has no rows, where `<order><id>1</id></order>` is one."""
    return root.name.lower().endswith(("s", "list", "response", "result")) and not root.name.lower().endswith(
        ("ss", "us")
    )


def _places(element: _Element, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], _Element]]:
    yield (names := (*above, element.name)), element
    for children in element.children.values():
        yield from _places(children[0], names)
