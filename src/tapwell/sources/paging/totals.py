"""What the API's own counts say about a walk: whether it may end, and whether rows moved under it."""

from msgspec.structs import replace

from tapwell.core.errors import SourceError
from tapwell.core.places import ResponsePlace
from tapwell.sources.page import Page
from tapwell.sources.paging.kinds import ByPage, Counted, Paged
from tapwell.sources.paging.progress import PagingFault, Progress
from tapwell.sources.paging.signs import as_count


class RowsMissing(PagingFault):
    """The result is more than the API will give. A narrower one may fit."""

    def __init__(self, cause: str, mend: str) -> None:
        super().__init__("rows-missing", cause, mend)


def waived(progress: Progress) -> Progress:
    """For a walk that was ended on purpose, and so owes nothing."""
    return replace(progress, total=None, lowest_total=None, total_pages=None)


def standing_rows(paging: Paged, progress: Progress) -> int:
    """The fewest different rows that the API had throughout a counted walk, by its own totals."""
    if not isinstance(paging, Counted) or paging.total_is == "estimate":
        return 0
    if progress.total is None:
        return min(progress.reached, ((progress.total_pages or 0) - 1) * progress.longest_page + 1)
    return progress.total - progress.gained


def note_totals(paging: Paged, before: Progress, page: Page) -> Progress:
    total = _read(paging.total, "total", before, page)
    pages = _read(paging.total_pages, "total_pages", before, page) if isinstance(paging, ByPage) else None
    now = before if pages is None else replace(before, total_pages=pages)
    if total is not None:
        change = 0 if before.total is None else total - before.total
        lowest = total if before.lowest_total is None else min(total, before.lowest_total)
        now = replace(now, total=total, lowest_total=lowest, gained=now.gained + max(0, change))
        lost = max(0, -change)
    else:
        lost = 0 if pages is None else max(0, (before.total_pages or 0) - pages) * before.longest_page
    # Any of the lost rows may have stood before our position, which moves unread rows behind it.
    is_counting = isinstance(paging, Counted) and paging.total_is == "exact"
    return replace(now, covered=max(0, now.covered - lost), lost=now.lost + lost) if is_counting else now


def _read(place: ResponsePlace | None, key: str, before: Progress, page: Page) -> int | None:
    if place is None:
        return None
    count = as_count(page.value(place))
    if count is None and page.count and not before.pages:
        cause = f"`paging.{key}` names `{place.text}`, but {page.response.summary} with no count there."
        raise SourceError("total-not-found", cause, f"Correct `paging.{key}`, or remove it.")
    # Some APIs count only for the first page, and one that uses a window function says 0 past the end.
    return None if count == 0 and before.pages else count


def expected_rows(paging: Paged, progress: Progress) -> int | None:
    """A cursor is not moved by rows that come and go, so it owes only the lowest total that it saw."""
    return progress.total if isinstance(paging, Counted) else progress.lowest_total


def rows_owed(paging: Paged, progress: Progress) -> int | None:
    """How far the walk is from the API's total: negative once it is past it, None if there is no exact one."""
    if paging.total_is == "estimate":
        return None
    if (total := expected_rows(paging, progress)) is not None:
        return total - progress.reached
    if isinstance(paging, ByPage) and isinstance(progress.at, int) and progress.total_pages is not None:
        pages = progress.total_pages - (progress.at - paging.start)
        # An API with no rows may still count one page.
        return pages * max(1, progress.longest_page) if progress.reached or pages > 1 else 0
    return None


def is_met(paging: Paged, progress: Progress) -> bool:
    owed = rows_owed(paging, progress)
    return owed is not None and owed <= 0


def is_unmet(paging: Paged, progress: Progress) -> bool:
    return (rows_owed(paging, progress) or 0) > 0


def check_total(paging: Paged, progress: Progress, ending: str) -> None:
    if is_unmet(paging, progress):
        total = expected_rows(paging, progress)
        said = f"{progress.total_pages:,} pages" if total is None else f"a total of {total:,}"
        raise RowsMissing(
            f"The API reports {said}, but gave {progress.reached:,} rows before {ending}. Nothing was stored.",
            "If it limits a result, read it in date windows with `incremental`, or page by cursor. "
            "Check `paging.start` too. If its total is only rough, add `total_is: estimate` to `paging`.",
        )


def check_window(paging: Paged, progress: Progress) -> None:
    if not paging.max_rows or is_met(paging, progress):
        return
    if progress.reached + max(0, rows_owed(paging, progress) or 0) >= paging.max_rows + is_unmet(paging, progress):
        raise RowsMissing(
            f"The result does not fit the API's window of {paging.max_rows:,} rows (`max_rows`). Nothing was stored.",
            "Read it in date windows, with `{{ since }}` and `{{ until }}`, or page by cursor.",
        )
