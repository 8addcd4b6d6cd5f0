"""Notices a walk that has stopped getting anywhere."""

from collections.abc import Sequence

from tapwell.core.places import Path
from tapwell.sources.page import Page
from tapwell.sources.paging.kinds import Position
from tapwell.sources.paging.progress import PagingFault, Progress

MAX_EMPTY_PAGES = 1000
_MOST_PAGES_WITH_THE_SAME_KEYS = 20


class LoopGuard:
    """A resumed walk remembers only its first and last page, and so notices a cycle on its second lap."""

    def __init__(self, key: Sequence[Path], progress: Progress) -> None:
        self._key = key or [Path.parse("id")]
        self._digests = {progress.first_digest, progress.last_digest}
        self._positions: set[int] = set()
        self._end_keys: object = None
        self._same_keys = self._empty_pages = 0

    def forget_pages(self) -> None:
        self._digests.clear()

    def revisits(self, at: Position, following: Position) -> bool:
        self._positions.add(hash(at))
        return hash(following) in self._positions

    def repeats(self, page: Page) -> bool:
        self._empty_pages = 0 if page.count else self._empty_pages + 1
        if self._empty_pages > MAX_EMPTY_PAGES:
            cause = f"The API gave {MAX_EMPTY_PAGES:,} empty pages in a row, each pointing to another."
            raise PagingFault("paging-loop", cause, "If it marks its last page, add `has_more` to `paging`.")
        if not page.count:
            return False
        if page.digest in self._digests:
            return True
        self._digests.add(page.digest)
        self._refuse_same_keys(page)
        return False

    def _refuse_same_keys(self, page: Page) -> None:
        """Rows that carry the time of the request make the same page look new."""
        found = [page.value_in(row, path) for path in self._key for row in page.rows[:1] + page.rows[-1:]]
        end_keys = [value for value in found if value is not None]
        self._same_keys = self._same_keys + 1 if end_keys and end_keys == self._end_keys else 0
        self._end_keys = end_keys
        if self._same_keys >= _MOST_PAGES_WITH_THE_SAME_KEYS:
            cause = f"{self._same_keys} pages in a row begin and end with the same keys, so paging would loop."
            raise PagingFault("paging-loop", cause, "Check `paging.param` and `key`.")
