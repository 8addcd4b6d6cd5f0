"""Reading only what changed: the settings, and the scale of times or integers that a watermark is on."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field, model_validator

from tapwell.core.settings import InRecord, PositiveSeconds, Seconds, Settings, Text, mistake
from tapwell.core.templates import to_text
from tapwell.core.times import EPOCH, EPOCH_UNITS, Zone, as_instant, check_format, from_epoch, is_number, parse_time
from tapwell.records.kinds import Kind, kind_of_strings, parse_times

# An instant, or with `format: integer` an integer.
Point = Any


class Incremental(Settings):
    """The request gets `{{ since }}` and `{{ until }}`, and the rows are merged by `key`."""

    field: InRecord = Field(description="The field that grows when a record changes.")
    start: Text | None = Field(
        None, description="The first `since`. Left out, a parameter that is only `since` is not sent."
    )
    lookback: Seconds = Field(0, description="How far before the watermark to read again, for rows that arrive late.")
    format: Annotated[
        str, AfterValidator(lambda text: check_format(text, ("iso", "date", *EPOCH_UNITS, "integer")))
    ] = Field(
        "iso",
        description="Of `since` and `until`: `iso`, `date`, `epoch_s`, `epoch_ms`, `integer` or a strftime pattern.",
    )
    timezone: Zone = Field("UTC", validate_default=True, description="The zone that the API reads and writes times in.")
    window: PositiveSeconds | None = Field(None, description="The longest span from `since` to `until` to ask for.")
    order: Literal["newest_first"] | None = Field(None, description="`newest_first` stops at rows older than `since`.")
    full_every: PositiveSeconds | None = Field(None, description="How often a run is `--full`, to drop deleted rows.")

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.start is not None and self.point(self.start) is None:
            sample = "1000" if self.counts else "2024-01-01"
            raise mistake("value-invalid", "`start` cannot be read.", f"Write it like `{sample}`.", key="start")
        if self.window and (self.counts or self.start is None):
            raise mistake("key-missing", "`window` needs a `start` that is a time.", "Add one.", key="window")
        if self.window and self.spell(EPOCH + timedelta(seconds=self.window)) == self.spell(EPOCH):
            raise mistake("value-invalid", "`window` is finer than `format` can say.", "Widen it.", key="window")
        return self

    @property
    def counts(self) -> bool:
        return self.format == "integer"

    @property
    def origin(self) -> Point:
        return 0 if self.counts else EPOCH

    def point(self, value: Any) -> Point | None:
        """A field's value on the scale. The field need not be in the request's format."""
        text = to_text(value).strip()
        if self.counts:
            return int(Decimal(text)) if is_number(text) else None
        for format in (self.format, None) if "%" in self.format else (None,):
            try:
                if format is None and is_number(text):
                    return from_epoch(text)
                return as_instant(parse_time(text, format), self.timezone)
            except (ValueError, OverflowError):
                continue
        return None

    def points(self, values: pa.Array) -> pa.Array:
        if self.counts and pa.types.is_integer(values.type):
            return values
        has_times = not self.counts and pa.types.is_string(values.type) and values.null_count < len(values)
        if has_times and kind_of_strings(values) is Kind.INSTANT:
            return parse_times(values, Kind.INSTANT)
        unique = pc.unique(values)
        points = [None if value is None else self.point(value) for value in unique.to_pylist()]
        type_ = pa.decimal128(38, 0) if self.counts else pa.timestamp("us", "UTC")
        return (
            pa.array(points, type_).take(pc.index_in(values, unique))
            if any(p is not None for p in points)
            else pa.nulls(len(values), type_)
        )

    def before(self, watermark: Point) -> Point:
        return watermark - (int(self.lookback) if self.counts else timedelta(seconds=self.lookback))

    def spell(self, point: Point, *, is_start: bool = False) -> str | int:
        """Always rounded down, so that a `since` skips nothing."""
        if self.counts:
            return int(point)
        if self.format in EPOCH_UNITS:
            return (point - EPOCH) * EPOCH_UNITS[self.format] // timedelta(seconds=1)  # type: ignore[no-any-return]
        local: datetime = point.astimezone(self.timezone).replace(microsecond=0)
        if self.format == "iso":
            return to_text(local)
        # The hour before the clocks go back comes twice, and the API may take the later one.
        if is_start and not re.search("%[zZ]", self.format) and self.format != "date":
            repeated = local.replace(fold=1).astimezone(UTC) - local.replace(fold=0).astimezone(UTC)
            local -= repeated * 2 if repeated and local.fold else repeated
        return local.date().isoformat() if self.format == "date" else local.strftime(self.format)


@dataclass(frozen=True)
class Window:
    since: Point | None
    until: datetime

    def halves(self, settings: Incremental) -> list["Window"]:
        """They share their middle, since the API may leave out either end. None, if the format cannot say it."""
        if settings.counts:
            return []
        since = self.since or EPOCH
        middle = (since + (self.until - since) / 2).replace(microsecond=0)
        if settings.spell(middle) in (settings.spell(since), settings.spell(self.until)):
            return []
        return [Window(since, middle), Window(middle, self.until)]

    def cut(self, seconds: float | None) -> list["Window"]:
        windows, since = [], self.since
        while seconds and since and (end := since + timedelta(seconds=seconds)) < self.until:
            windows.append(Window(since, since := end))
        return [*windows, Window(since, self.until)]
