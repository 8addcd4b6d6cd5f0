"""Any records, split into any pages, come back equal, through both decode paths."""

import json
import tempfile
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from unittest import mock

from harness import CHAIN, Desk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tapwell.records.bulk import BulkReader


class Token(str):
    """A number, as it is written."""


zones = st.sampled_from([UTC, timezone(timedelta(hours=5, minutes=30))])
numbers = [
    st.integers(-100, 100).map(Token),
    (st.integers(2**53 - 2, 2**53 + 2) | st.integers(2**63 - 2, 2**63 + 2) | st.integers(-(10**42), 10**42)).map(Token),
    st.floats(allow_nan=False, allow_infinity=False).map(repr).map(Token),
    st.floats(-1000, 1000).map(repr).map(Token),
    st.builds("{}.{}1".format, st.integers(1, 10**9), st.integers(10**17, 10**20)).map(Token),
]
plain_kinds = [
    *numbers,
    st.one_of(numbers),
    st.booleans(),
    st.text(max_size=6) | st.sampled_from(["007", "1e5", "", "null", "2024-13-01", ": 1.00000000000000000001"]),
    st.dates().map(date.isoformat),
    st.datetimes().map(datetime.isoformat),
    st.datetimes(timezones=zones).map(datetime.isoformat),
]
# These keys are their own column names, so the test can tell where each value belongs.
keys = st.sampled_from(["a", "b", "c", "名"])
anything = st.recursive(
    st.one_of(plain_kinds) | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def kinds_of_object(draw, depth=0):
    """Most fields keep to one kind, as real ones do, or the bulk path would never get its turn."""
    kinds = st.sampled_from([*plain_kinds, anything, st.lists(anything, max_size=2)])
    fields = draw(st.dictionaries(keys, kinds | kinds_of_object(depth + 1) if depth < 2 else kinds, min_size=1))
    return st.fixed_dictionaries({}, optional={key: st.one_of(kind, kind, st.none()) for key, kind in fields.items()})


@st.composite
def paged_records(draw):
    record = draw(kinds_of_object())
    rows = draw(st.lists(record, min_size=1, max_size=8))
    # The second half repeats the first, so the shape is known by then.
    odd = draw(st.lists(st.dictionaries(keys, anything, max_size=2), max_size=1))
    rows = [{"n": Token(n)} | row for n, row in enumerate(rows + rows + odd)]
    cuts = sorted(draw(st.lists(st.integers(0, len(rows)), max_size=5)))
    return [rows[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True)]


def written(value, gap):
    if isinstance(value, dict):
        return "{" + f",{gap}".join(f'"{key}":{gap}{written(member, gap)}' for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + f",{gap}".join(written(item, gap) for item in value) + "]"
    return value if isinstance(value, Token) else json.dumps(value)


def is_equal(sent, stored):
    if isinstance(sent, Token):
        return not isinstance(stored, bool) and Decimal(sent) == Decimal(str(stored))
    if isinstance(sent, bool):
        return stored is sent or stored == json.dumps(sent)
    if isinstance(sent, dict | list):
        return stored == written(sent, "")
    return stored == (type(stored).fromisoformat(sent) if isinstance(stored, date) else sent)


def take(sent, row, name):
    """Removes from the row the columns that hold this value."""
    if isinstance(sent, dict) and sent and row.get(name) is None:
        for key, member in sent.items():
            take(member, row, f"{name}__{key}" if name else key)
    elif sent is not None:
        assert is_equal(sent, row.pop(name)), name


def load(api, pages, gap, *, batch_rows, read_in_bulk):
    api.serve_chain(*([written(row, gap) for row in page] for page in pages))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("tapwell.runs.intake._BATCH_ROWS", batch_rows),
        mock.patch.object(BulkReader, "read", read_in_bulk),
    ):
        desk = Desk(Path(folder), api)
        desk.define(**CHAIN)
        assert desk.sync().status == "succeeded"
        return desk.project.sql("select * from api.items order by n")


def test_any_records_in_any_pages_come_back_equal(api):
    bulk_reads, read = [], BulkReader.read

    def counting_read(*arguments):
        bulk_reads.append(reading := read(*arguments))
        return reading

    @settings(max_examples=80, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(paged_records(), st.sampled_from(["", "\n "]), st.integers(1, 4))
    def check(pages, gap, batch_rows):
        rows = [row for page in pages for row in page]

        careful = load(api, [rows], gap, batch_rows=1000, read_in_bulk=lambda *_: None)
        bulk = load(api, pages, gap, batch_rows=batch_rows, read_in_bulk=counting_read)

        assert bulk.schema == careful.schema
        assert bulk.to_pylist() == careful.to_pylist()
        for sent, row in zip(rows, bulk.to_pylist(), strict=True):
            take(sent, row, "")
            assert set(row.values()) <= {None}

    check()

    assert sum(reading is not None for reading in bulk_reads) > 100
