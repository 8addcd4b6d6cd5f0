"""The careful path: any records to columns, a field at a time. It alone widens the shape."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import msgspec
import pyarrow as pa
from msgspec import Raw

from tapwell.records.kinds import read_tokens
from tapwell.records.shape import MAX_COLUMNS, MAX_FLATTENED_LEVELS, Field, Keys, keys_are_data

NULL = b"null"

_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def compact(values: Sequence[Raw | bytes]) -> list[bytes]:
    """JSON values with no white space between their parts. Numbers and strings keep their spelling."""
    return list(map(bytes, _items(msgspec.json.format(b"[%s]" % b",".join(values), indent=-1))))


class TooWide(Exception):
    """The object at `keys` must be sealed before these records can be read."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys


class CarefulReading:
    """Gathers the columns of one batch. Tokens are compact JSON values."""

    def __init__(self, shape: Field) -> None:
        self.columns: dict[Keys, pa.Array] = {}
        self.repairs: Counter[str] = Counter()
        self._shape = shape
        self._width = len(shape.columns())

    def read(self, keys: Keys, tokens: Sequence[bytes]) -> None:
        field = self._shape.at(keys)
        if not field.flattened and not field.kinds and len(keys) < MAX_FLATTENED_LEVELS:
            field.flattened = next((token for token in tokens if token != NULL), NULL).startswith(b"{")
            self._width -= field.flattened
        if field.flattened:
            self._read_members(keys, field, [token if token.startswith(b"{") else b"{}" for token in tokens])
            if not field.sealed:
                # No member can say that an object was empty, so `{}` stays in the field's own column.
                tokens = [NULL if token.startswith(b'{"' if keys else b"{") else token for token in tokens]
        array, kinds = read_tokens(tokens, field.kinds, depth=len(keys))
        field.kinds |= kinds
        if kinds:
            self.columns[keys] = array

    def _read_members(self, keys: Keys, field: Field, tokens: list[bytes]) -> None:
        text = b"[%s]" % b",".join(tokens)
        objects = _objects(text)
        present = dict.fromkeys(chain.from_iterable(objects))
        if not field.sealed:
            self._add_members(keys, field, [key for key in present if key not in field.members])
            field.hollow |= bool(keys) and any(o and all(bytes(v) == NULL for v in o.values()) for o in objects)
            if len(msgspec.json.encode(objects)) != len(text):
                self._count_repeated_keys(tokens, objects)
        for key in field.members:
            if key in present:
                self.read((*keys, key), [bytes(members.get(key, NULL)) for members in objects])

    def _add_members(self, keys: Keys, field: Field, added: list[str]) -> None:
        if added and keys_are_data([*field.members, *added], is_root=not keys):
            raise TooWide(keys)
        field.members |= {key: Field() for key in added}
        self._width += len(added)
        if added and self._width > MAX_COLUMNS:
            raise TooWide(self._shape.widest())

    def _count_repeated_keys(self, tokens: list[bytes], objects: list[dict[str, Raw]]) -> None:
        for token, members in zip(tokens, objects, strict=True):
            if len(msgspec.json.encode(members)) != len(token):  # Or a key was merely written with escapes.
                written = json.loads(token, object_pairs_hook=len, parse_int=str, parse_float=str)
                if written > len(members):
                    self.repairs["repeated key: its last value stored"] += written - len(members)
