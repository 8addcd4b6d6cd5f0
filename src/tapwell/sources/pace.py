"""How fast one source is asked: its concurrency, its rate limits, and the waits that it demands."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from tapwell.core.settings import parse_duration, parsed_by

_UNITS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d"}
# A request may reach the API this much later than it was sent, and bunch with those after it.
_JITTER_SECONDS = 0.1


@dataclass(frozen=True)
class Rate:
    requests: int
    seconds: float


def _parse_rate(written: Any) -> Rate:
    match = re.fullmatch(r"\s*([1-9]\d{0,9})\s*/\s*([1-9]\d{0,5})?\s*([a-z]+?)s??\s*", str(written))
    if not match or _UNITS.get(match[3], match[3]) not in ("s", "m", "h", "d"):
        raise ValueError("it must be a rate such as `10/s`, `100/10s`, `600/m`, `5000/h` or `10000/d`")
    return Rate(int(match[1]), parse_duration(f"{match[2] or 1}{_UNITS.get(match[3], match[3])}"))


RateLimit = Annotated[Rate, parsed_by(_parse_rate, "string")]


@dataclass
class _Sent:
    arrived_by: float


class Pace:
    def __init__(self, concurrency: int, rates: Sequence[Rate]) -> None:
        self._concurrency = concurrency
        self._allowed = float(concurrency)
        self._running = 0
        self._windows = [(rate, deque[_Sent](maxlen=rate.requests)) for rate in rates]
        self._paused_until = 0.0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def width(self) -> int:
        """How many requests are worth having under way. Under a rate limit, a wrong guess has a price."""
        return min([int(self._allowed), *(max(1, int(rate.requests / rate.seconds)) for rate, _ in self._windows)])

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def pause(self, seconds: float) -> None:
        """Halves the concurrency too, once for all the requests that meet one throttle."""
        if not self.is_paused:
            self._allowed = max(1, min(self._allowed, self._concurrency) / 2)
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def note_success(self) -> None:
        self._allowed = min(self._concurrency, self._allowed + 1 / self._allowed)

    def wait_seconds(self) -> float:
        opens = [sent[0].arrived_by + rate.seconds for rate, sent in self._windows if len(sent) == rate.requests]
        return max([self._paused_until, *opens]) - time.monotonic()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._queue:
            while True:
                if self._running >= int(self._allowed):
                    self._freed.clear()
                    await self._freed.wait()
                elif (seconds := self.wait_seconds()) > 0:
                    await asyncio.sleep(seconds)
                else:
                    break
            self._running += 1
            sent = _Sent(time.monotonic() + _JITTER_SECONDS)
            for _, window in self._windows:
                window.append(sent)
        try:
            yield
            sent.arrived_by = min(sent.arrived_by, time.monotonic())
        finally:
            self._running -= 1
            self._freed.set()
