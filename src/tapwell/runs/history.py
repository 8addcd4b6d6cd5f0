"""Keeping one snapshot for each day or month."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Annotated, Any, Literal

from pydantic import Field

from tapwell.core.settings import Settings, parse_duration, parsed_by, shorthand_for
from tapwell.core.times import end_of_month, start_of_month

_DAY = timedelta(days=1)


def _parse_lookback(value: Any) -> int | timedelta:
    return value if isinstance(value, int) and value >= 0 else timedelta(seconds=parse_duration(value))


class History(Settings):
    """Each run replaces its own period, in the column `_period`. Also written `history: daily` or `monthly`."""

    every: Literal["daily", "monthly"] = Field(description="`daily` or `monthly`.")
    start: date | None = Field(None, description="Periods from this day on are read if they were missed.")
    lookback: Annotated[int | timedelta, parsed_by(_parse_lookback, "string", "integer")] = Field(
        0, description="Earlier periods to read again in every run: how many, or a duration such as `3d`."
    )

    def period_of(self, day: date) -> date:
        return day if self.every == "daily" else start_of_month(day)

    def last_day_of(self, period: date) -> date:
        return period if self.every == "daily" else end_of_month(period)

    def days_to_read(self, today: date, read_on: Mapping[date, date], *, is_dated: bool, is_full: bool) -> list[date]:
        """The `today` of each read. An earlier period is read as of its last day."""
        current = self.period_of(today)
        periods = {current}
        if is_dated and (earlier := [period for period in read_on if period < start_of_month(today)]):
            # The new month's first run completes the old one.
            last = self.period_of(end_of_month(max(earlier)))
            if read_on.get(last, last) <= self.last_day_of(last):
                periods.add(last)
        first = current
        if isinstance(self.lookback, timedelta):
            first = self.period_of(today - self.lookback)
        for _ in range(self.lookback if isinstance(self.lookback, int) else 0):
            first = self.period_of(first - _DAY)
        period = self.period_of(self.start) if self.start else first
        while period < current:
            is_complete = read_on.get(period, period) > self.last_day_of(period)
            if is_full or period >= first or not is_complete:
                periods.add(period)
            period = self.last_day_of(period) + _DAY
        return [min(today, self.last_day_of(period)) for period in sorted(periods)]


HistoryOrWord = Annotated[History, shorthand_for("every")]
