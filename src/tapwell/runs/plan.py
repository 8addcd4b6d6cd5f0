"""Everything that a run of one table needs, checked and with its names resolved."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

from tapwell.core.places import Path
from tapwell.core.templates import Context
from tapwell.destinations.adapter import Destination, TableName
from tapwell.destinations.load import Mode
from tapwell.sources.client import Connection
from tapwell.sources.endpoint import Endpoint


@dataclass(frozen=True)
class TablePlan:
    name: TableName
    connection: Connection
    endpoints: Sequence[Endpoint]
    names: Context
    timezone: tzinfo
    key: Sequence[Path]
    mode: Mode
    allow_empty: bool
    destination: Destination
    # Covers whatever decides which rows are read. A stage is resumed only under the same one.
    fingerprint: str

    def context(self, now: datetime) -> Context:
        return {**self.names, **clock_names(now, self.timezone)}


def clock_names(now: datetime, timezone: tzinfo) -> Context:
    local = now.astimezone(timezone).replace(microsecond=0)
    return {"now": local, "today": local.date()}
