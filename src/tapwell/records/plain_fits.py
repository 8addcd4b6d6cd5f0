"""The usual case of a declared column, in Arrow: every value plainly fits. Anything else is left to `Declared`."""

from collections.abc import Sequence
from datetime import UTC

import pyarrow as pa
import pyarrow.compute as pc

from tapwell.core.times import EPOCH_UNITS
from tapwell.records.declared import TIME_TYPES, Declared, exact_type
from tapwell.records.kinds import Kind, kind_of_strings, kinds_of_strings, parse_times
from tapwell.records.rows import Typing

Fitted = tuple[pa.Array, set[Kind]]


def fit_plainly(declared: Declared, tokens: Sequence[bytes | None]) -> Fitted | None:
    written = pa.array(tokens, pa.binary()).cast(pa.string())
    written = pc.if_else(pc.equal(written, "null"), None, written)
    if written.null_count == len(written) or pc.any(pc.match_substring_regex(written, r"\\|^[\[{]")).as_py():
        return None
    texts = pc.ascii_trim(written, '"')
    if declared.type in TIME_TYPES:
        return _times(declared, texts)
    if declared.format or declared.type == "json":
        return None
    if declared.type == "number":
        fits = _all(texts, r"-?(?:0|[1-9]\d{0,8})(?:\.\d{1,6})?")
        return (texts, kinds_of_strings(texts, (), Typing.TEXT)) if fits else None
    exact = exact_type(declared.type)
    assert exact
    whole, fraction = exact.precision - exact.scale, rf"(?:\.\d{{1,{exact.scale}}})?" if exact.scale else ""
    pattern, kind = {
        "text": ("(?s:.*)", Kind.TEXT),
        "boolean": ("true|false", Kind.BOOLEAN),
        "integer": (r"-?\d{1,18}", Kind.INTEGER),
        "float": (r"-?\d{1,30}(?:\.\d{1,30})?", Kind.FLOAT),
        "decimal": (rf"-?\d{{1,{whole}}}{fraction}" if whole else f"-?0{fraction}", Kind.LONG_NUMBER),
    }[exact.name]
    return (texts, {kind}) if _all(texts, pattern) else None


def _all(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^(?:{pattern})$")).as_py())


def _times(declared: Declared, texts: pa.Array) -> Fitted | None:
    if declared.format in EPOCH_UNITS:
        if declared.type == "date" or not _all(texts, rf"\d{{1,{11 if declared.format == 'epoch_s' else 14}}}"):
            return None
        kind, moments = Kind.INSTANT, pc.multiply(texts.cast(pa.int64()), 10**6 // EPOCH_UNITS[declared.format])
    elif declared.format not in (None, "iso") or (kind := kind_of_strings(texts)) is Kind.TEXT:
        return None
    elif declared.type == "date":
        return (texts, {kind}) if kind is Kind.DATE else None
    elif kind is not Kind.INSTANT and declared.zone is not UTC:
        return None
    else:
        moments = parse_times(texts, kind)
    # Both readings of `spell_time` are the same here, or an instant leaves the first unused.
    spelled = moments.cast(pa.timestamp("us")).cast(pa.string())
    kind = Kind.LOCAL_TIME if kind is Kind.DATE and declared.type == "timestamp" else kind
    return pc.binary_join_element_wise(spelled, spelled, " "), {kind}
