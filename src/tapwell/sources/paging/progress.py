"""How far a walk has come: plain data, staged with the rows that it accounts for."""

from dataclasses import dataclass

import msgspec

from tapwell.core.errors import SourceError
from tapwell.records.rows import Rows
from tapwell.sources.paging.kinds import Position


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    at: Position = None
    stopped_because: str | None = None
    # How many of the API's rows lie before `at`, and how many of its first rows are known to have been read.
    # They differ only after rows were deleted during the walk.
    reached: int = 0
    covered: int = 0
    pages: int = 0
    longest_page: int = 0
    was_short: bool = False
    first_digest: str = ""
    last_digest: str = ""
    total: int | None = None
    lowest_total: int | None = None
    gained: int = 0
    lost: int = 0
    total_pages: int | None = None


@dataclass(frozen=True)
class Step:
    """Rows that are data, if there are any, and the progress once they are staged."""

    rows: Rows | None
    progress: Progress


class PagingFault(SourceError):
    """The pages do not add up, so what was staged cannot be resumed."""


class ReadAgain(PagingFault):
    """The rows moved under the walk. A fresh read may find them still."""
