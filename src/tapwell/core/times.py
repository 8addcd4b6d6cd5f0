"""Times as APIs write them."""

import re
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tapwell.core.settings import as_text, parsed_by

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EPOCH_UNITS = {"epoch_s": 1, "epoch_ms": 1000}
# As seconds this is the year 5138, and as milliseconds 1973.
_SURELY_MILLISECONDS = 10**11


def _parse_zone(name: Any) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(as_text(name))
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError("it must be a time zone such as `Europe/Oslo`") from error


Zone = Annotated[tzinfo, parsed_by(_parse_zone, "string")]


def start_of_month(day: date) -> date:
    return day.replace(day=1)


def end_of_month(day: date) -> date:
    return day.replace(day=monthrange(day.year, day.month)[1])


def check_format(format: str, names: tuple[str, ...]) -> str:
    if format not in names and "%" not in format:
        raise ValueError(f"it must be {', '.join(names)}, or a pattern such as `%d/%m/%Y`")
    return format


def is_number(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) is not None


def from_epoch(text: str, format: str | None = None) -> datetime:
    """With no format, the size of the number tells its unit."""
    unit = EPOCH_UNITS.get(format or "") or (1000 if abs(Decimal(text)) >= _SURELY_MILLISECONDS else 1)
    return EPOCH + timedelta(microseconds=int(Decimal(text) * 1_000_000 / unit))


def parse_time(text: str, format: str | None) -> date | datetime:
    """Raises ValueError. With no format, only spellings that can be read in one way are taken."""
    try:
        if format in EPOCH_UNITS and is_number(text):
            return from_epoch(text, format)
        if format and "%" in format:
            moment = datetime.strptime(text, format)
            return moment if re.search("%[HIMSfzcX]", format) else moment.date()
        if not re.match(r"\d{4}[-/]\d\d[-/]\d\d", text):
            # Mail's spelling, as in feeds, names its month. The library would also guess at a two-digit year.
            if not re.fullmatch(r"(\w{3}, )?\d\d? \w{3} \d{4} \d\d:\d\d(:\d\d)? (GMT|UTC?|Z|[-+]\d{4})", text):
                raise ValueError(text)
            moment = parsedate_to_datetime(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC)
        text = re.sub(r" ?(UTC|z)$| (?=[-+]\d)", lambda match: "Z" if match[1] else "", text.replace("/", "-", 2))
        return date.fromisoformat(text) if len(text) == 10 else datetime.fromisoformat(text)
    except OverflowError as error:
        raise ValueError(text) from error


def as_instant(moment: date | datetime, zone: tzinfo) -> datetime:
    """A time with no zone is read in `zone`, and a date as its midnight there."""
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
