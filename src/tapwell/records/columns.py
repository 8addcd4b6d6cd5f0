"""A table's columns: the narrowest type that keeps every value of a run, and the batches in that type."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Context, Decimal
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tapwell.records.kinds import NUMBERS, TIME_TYPES, Kind, parse_times, spell_float
from tapwell.records.names import name_columns
from tapwell.records.shape import Field, Keys

DECIMAL_DIGITS = 38

# `unknown` is stored as text, and has held only nulls so far.
TypeName = Literal["unknown", "boolean", "integer", "float", "decimal", "date", "local_time", "instant", "text", "json"]


class ColumnType(msgspec.Struct, frozen=True, omit_defaults=True):
    name: TypeName
    scale: int = 0
    precision: int = DECIMAL_DIGITS

    def __str__(self) -> str:
        spelled = {"decimal": f"decimal({self.precision},{self.scale})", "instant": "timestamptz"}
        return (spelled | {"local_time": "timestamp"}).get(self.name, self.name)

    @property
    def arrow(self) -> pa.DataType:
        if self.name == "decimal":
            return pa.decimal128(self.precision, self.scale)
        plain = {"boolean": pa.bool_(), "integer": pa.int64(), "float": pa.float64()}
        return (plain | {kind.value: type_ for kind, type_ in TIME_TYPES.items()}).get(self.name, pa.string())


TEXT = ColumnType("text")
JSON_MARK = {b"tapwell.type": b"json"}


class Column(msgspec.Struct, frozen=True):
    keys: Keys
    name: str
    type: ColumnType

    @property
    def arrow(self) -> pa.Field:
        return pa.field(self.name, self.type.arrow, metadata=JSON_MARK if self.type.name == "json" else None)


def settle_columns(
    shape: Field,
    stored: Sequence[Column],
    *,
    other_names: Iterable[str],
    staged_values: Callable[[Keys], Iterable[pa.Array]],
    stored_values: Callable[[Column], Iterable[pa.Array]],
) -> list[Column]:
    """The stored columns, widened where they must be, and then the new ones."""
    fields, before = shape.columns(), {column.keys: column for column in stored}
    taken = [*other_names, *(column.name for column in stored)]
    names = {keys: column.name for keys, column in before.items()}
    names |= dict.fromkeys((keys for keys in fields if keys not in before), "")
    names |= name_columns([keys for keys in fields if keys not in before], taken)
    columns = []
    for keys, name in names.items():
        old = before.get(keys)
        type_ = _type_of(fields[keys].kinds if keys in fields else set())
        if old and old.type == TEXT:
            type_ = TEXT
        elif type_.name == "decimal":
            type_ = _decimal_for(staged_values(keys), old, stored_values)
        columns.append(Column(keys, name, type_))
    return columns


def _type_of(kinds: set[Kind]) -> ColumnType:
    if not kinds:
        return ColumnType("unknown")
    if kinds <= {Kind.INTEGER, Kind.WIDE_INTEGER}:
        return ColumnType("integer")
    if kinds <= {Kind.INTEGER, Kind.FLOAT}:
        return ColumnType("float")
    if kinds <= NUMBERS:
        return ColumnType("decimal")
    return ColumnType(next(iter(kinds)).value) if len(kinds) == 1 else TEXT  # type: ignore[arg-type]


def _decimal_for(
    staged: Iterable[pa.Array], old: Column | None, stored_values: Callable[[Column], Iterable[pa.Array]]
) -> ColumnType:
    whole, scale = _digits(staged)
    if old and (old.type.name != "decimal" or scale > old.type.scale):
        whole, scale = map(max, (whole, scale), _digits(stored_values(old)))
    scale = max(scale, old.type.scale if old else 0)
    return ColumnType("decimal", scale) if whole + scale <= DECIMAL_DIGITS else TEXT


def _digits(arrays: Iterable[pa.Array]) -> tuple[int, int]:
    """The most digits that any number needs before its point, and after it."""
    whole = scale = 0
    for array in arrays:
        for text in as_text(pc.unique(array.drop_null())).to_pylist():
            mantissa, _, exponent = text.lower().partition("e")
            before, _, after = mantissa.lstrip("-").partition(".")
            if digits := (before + after).lstrip("0"):
                shift = (int(exponent or 0) if len(exponent) < 100 else DECIMAL_DIGITS**2) - len(after)
                whole = max(whole, len(digits) + shift)
                scale = max(scale, -shift - (len(digits) - len(digits.rstrip("0"))))
    return whole, scale


def as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_floating(array.type):
        return pa.array([None if value is None else spell_float(value) for value in array.to_pylist()], pa.string())
    return array.cast(pa.string())


def convert(array: pa.Array, type_: ColumnType) -> pa.Array:
    """A staged array in its column's type, which was chosen to hold all of it."""
    if array.type == type_.arrow:
        return array
    if type_.name in TIME_TYPES:
        return parse_times(array, Kind(type_.name))
    if type_.name == "decimal":
        exact = Context(prec=DECIMAL_DIGITS)
        numbers = (None if text is None else Decimal(text).normalize(exact) for text in as_text(array).to_pylist())
        return pa.array([None if number is None else f"{number:f}" for number in numbers], pa.string()).cast(
            type_.arrow
        )
    return as_text(array) if type_.arrow == pa.string() else array.cast(type_.arrow)


def typed_batch(count: int, arrays: dict[Keys, pa.Array], columns: Sequence[Column]) -> pa.RecordBatch:
    typed = [
        convert(arrays[column.keys], column.type) if column.keys in arrays else pa.nulls(count, column.type.arrow)
        for column in columns
    ]
    return pa.RecordBatch.from_arrays(typed, schema=pa.schema([column.arrow for column in columns]))
