"""The bulk path: a strict decode against the known shape, in Arrow, with the GIL released.

It gives up on anything that the careful path might read differently, and hands that path the fields that Arrow
cannot read exactly: arrays, long numbers and mixed kinds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from msgspec import Raw

from tapwell.records.careful import NULL, compact
from tapwell.records.kinds import LARGEST_EXACT_DOUBLE, STRINGS, Kind, kinds_of_strings
from tapwell.records.rows import Typing
from tapwell.records.shape import Field, Keys, is_own

# A fraction of 18 significant digits or more, or an exponent near a double's limits. Ordinary doubles do not match.
_LONG_FRACTION = (
    r":\s*-?(?:"
    + "|".join(rf"[1-9]\d{{{whole - 1}}}\.\d{{{18 - whole}}}" for whole in range(1, 18))
    + r"|[1-9]\d{17,}[.eE]|0\.0*[1-9]\d{17}|0\.0{200}|[\d.]+[eE][-+]?\d{3})"
)


class _Unfit(Exception):
    pass


@dataclass
class BulkReading:
    columns: dict[Keys, pa.Array] = field(default_factory=dict)
    kinds: dict[Keys, set[Kind]] = field(default_factory=dict)
    tokens: dict[Keys, list[bytes]] = field(default_factory=dict)


class BulkReader:
    """Made from a shape that it never changes, so threads can share it."""

    def __init__(self, shape: Field) -> None:
        self.shape = shape.copy()
        self._layout = cache(partial(_Layout, self.shape))
        self._has_floats = any(Kind.FLOAT in field.kinds for _, field in self.shape.walk())

    def read(self, count: int, lines: bytes, typing: Typing) -> BulkReading | None:
        """`lines` holds `count` rows, one after another, as valid UTF-8."""
        may_round = self._has_floats and typing == Typing.JSON
        is_long = may_round and pc.match_substring_regex(as_arrow(lines), _LONG_FRACTION)[0].as_py()
        layout = self._layout(typing, floats_as_tokens=is_long)
        try:
            return layout.read(count, lines)
        except (_Unfit, pa.ArrowInvalid, pa.ArrowNotImplementedError, msgspec.DecodeError):
            return None


class _Layout:
    """Which fields Arrow reads, and which are cut out as tokens."""

    def __init__(self, shape: Field, typing: Typing, *, floats_as_tokens: bool) -> None:
        self._typing = typing
        self._shape = shape
        self._floats_as_tokens = floats_as_tokens
        self._cut: list[Keys] = []
        root = self._arrow_type((), shape)
        self._options = None
        if pa.types.is_struct(root) and root.num_fields:
            try:
                self._cutter = msgspec.json.Decoder(_struct_of(self._cut))
            except ValueError:  # msgspec takes no key with a quote, a backslash or a control character.
                return
            self._options = pa.json.ParseOptions(explicit_schema=pa.schema(root), unexpected_field_behavior="error")

    def _arrow_type(self, keys: Keys, field: Field) -> pa.DataType:
        kinds = field.kinds
        if field.flattened:
            members = {key: inner for key, inner in field.members.items() if not is_own(key)}
            # Arrow crashes on a NUL in a field's name.
            if not (kinds or field.sealed or field.hollow or any("\0" in key for key in members)):
                return pa.struct({key: self._arrow_type((*keys, key), inner) for key, inner in members.items()})
        elif not kinds:
            return pa.null()
        elif kinds <= STRINGS or (self._typing != Typing.JSON and Kind.JSON not in kinds):
            return pa.string()
        elif kinds == {Kind.BOOLEAN}:
            return pa.bool_()
        elif kinds <= {Kind.INTEGER, Kind.WIDE_INTEGER}:
            return pa.int64()
        elif kinds <= {Kind.INTEGER, Kind.FLOAT} and not self._floats_as_tokens:
            return pa.float64()
        self._cut.append(keys)
        return pa.null()

    def read(self, count: int, lines: bytes) -> BulkReading:
        if self._options is None:
            raise _Unfit
        reading = BulkReading()
        if self._cut:
            lines = self._cut_tokens(lines, reading)
        whole = pa.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
        table = pa.json.read_json(pa.BufferReader(lines), whole, self._options)
        if table.num_rows != count:
            raise _Unfit
        for key, column in zip(table.column_names, table.columns, strict=True):
            self._take((key,), column.chunk(0) if column.num_chunks == 1 else column.combine_chunks(), reading)
        return reading

    def _cut_tokens(self, lines: bytes, reading: BulkReading) -> bytes:
        """Leaves null where each token stood, so Arrow still sees, and refuses, any unknown or repeated key."""
        records = self._cutter.decode_lines(lines)
        base, spans = pa.py_buffer(lines).address, []
        for keys in self._cut:
            tokens = records
            for name in map(_attribute, keys):
                tokens = [getattr(holder, name, None) for holder in tokens]
            # As `offset_in` does, less the cost of finding the text's address each time.
            spans += [(pa.py_buffer(token).address - base, len(token)) for token in tokens if token]
            reading.tokens[keys] = compact([token or NULL for token in tokens])
        spans.sort()
        starts, ends = [0, *map(sum, spans)], [*(start for start, _ in spans), len(lines)]
        return NULL.join([lines[start:end] for start, end in zip(starts, ends, strict=True)])

    def _take(self, keys: Keys, array: pa.Array, reading: BulkReading) -> None:
        if array.null_count == len(array):
            return
        if pa.types.is_struct(array.type):
            members = array.flatten()
            self._refuse_hollow(keys, array, members, reading)
            for member_field, member in zip(array.type, members, strict=True):
                self._take((*keys, member_field.name), member, reading)
            return
        reading.columns[keys] = array
        if pa.types.is_string(array.type):
            reading.kinds[keys] = kinds_of_strings(array, self._shape.at(keys).kinds, self._typing)
        elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            reach = max(abs(extreme) for extreme in pc.min_max(array).as_py().values())
            if pa.types.is_integer(array.type):
                reading.kinds[keys] = {Kind.WIDE_INTEGER if reach > LARGEST_EXACT_DOUBLE else Kind.INTEGER}
            elif reach >= LARGEST_EXACT_DOUBLE:  # It may have been an integer, now rounded.
                raise _Unfit

    def _refuse_hollow(self, keys: Keys, objects: pa.Array, members: list[pa.Array], reading: BulkReading) -> None:
        """An object with no value in it may be `{}`, which has a column of its own."""
        if any(member.null_count == objects.null_count for member in members):
            return
        filled = objects.is_null()
        for member in members:
            filled = pc.or_(filled, member.is_valid())
        for inner, tokens in reading.tokens.items():
            if inner[:-1] == keys:
                filled = pc.or_(filled, pa.array([token != NULL for token in tokens]))
        if filled.false_count:
            raise _Unfit


def _attribute(key: str) -> str:
    return f"_{key.encode().hex()}"


def _struct_of(fields: Sequence[Keys]) -> Any:
    """A type that decodes just these fields, as Raw, and skips the rest."""
    if () in fields:
        return Raw
    below = {keys[0]: [inner[1:] for inner in fields if inner[0] == keys[0]] for keys in fields}
    types = {key: _struct_of(inner) for key, inner in below.items()}
    members = [(_attribute(key), Raw if type_ is Raw else type_ | None, None) for key, type_ in types.items()]
    return msgspec.defstruct("Record", members, rename={_attribute(key): key for key in below}, gc=False)


def as_arrow(text: bytes) -> pa.Array:
    """An array of one binary value, with no copy made."""
    ends = pa.array([0, len(text)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(text)])
