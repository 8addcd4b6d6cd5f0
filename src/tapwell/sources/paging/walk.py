"""The one loop that walks an endpoint's pages. It alone decides what is data and what is the end."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tapwell.core.errors import SourceError
from tapwell.core.places import Path
from tapwell.sources.client import Client
from tapwell.sources.page import Page
from tapwell.sources.paging import totals
from tapwell.sources.paging.kinds import AnyPaging, ByCursor, ByLink, ByPage, Counted, NoPaging, Position
from tapwell.sources.paging.lookahead import Lookahead
from tapwell.sources.paging.loops import LoopGuard
from tapwell.sources.paging.progress import PagingFault, Progress, ReadAgain
from tapwell.sources.paging.signs import as_flag, sign_of_next_page
from tapwell.sources.response import Refused

Fetch = Callable[[Position], Awaitable[Page]]

_PAST_THE_END = (400, 404, 416)
_MOST_STEPS_BACK = 20


@dataclass(frozen=True)
class Step:
    """A page whose rows are data, if there is one, and the progress once they are staged."""

    page: Page | None
    progress: Progress


async def walk(
    paging: AnyPaging | None, fetch: Fetch, client: Client, *, key: Sequence[Path], saved: Progress | None
) -> AsyncGenerator[Step]:
    if paging is None or isinstance(paging, NoPaging):
        yield _only_page(await fetch(None), is_declared=paging is not None)
        return
    ahead = Lookahead(fetch, client)
    walker = _Walker(paging, ahead, key, saved)
    try:
        while walker.progress.stopped_because is None:
            step = await walker.step()
            ahead.expect(walker.guesses(client.connection.concurrency))
            yield step
    finally:
        ahead.expect([])


def _only_page(page: Page, *, is_declared: bool) -> Step:
    if page.absence:
        raise page.absence
    if not is_declared and (sign := sign_of_next_page(page)):
        raise PagingFault(
            "paging-needed",
            f"The table has no `paging`, but the response shows {sign.found}.",
            f"Add `paging: {sign.paging}`. If this one page is all that you want, add `paging: none`.",
        )
    return Step(page, Progress(stopped_because="the table has one page", reached=len(page.rows), pages=1))


class _Walker:
    def __init__(
        self,
        paging: Counted | ByCursor | ByLink,
        ahead: Lookahead,
        key: Sequence[Path],
        saved: Progress | None,
    ) -> None:
        self.progress = saved or Progress(at=paging.first())
        self._paging = paging
        self._ahead = ahead
        self._has_key = bool(key)
        self._guard = LoopGuard(key, self.progress)
        self._is_resuming = saved is not None
        self._last_page: Page | None = None
        self._furthest = self._steps_back = 0

    async def step(self) -> Step:
        try:
            page = await self._ahead.take(self.progress.at)
            step = await self._judge(page)
        except SourceError as error:
            if self._is_resuming and _refuses_position(error):
                raise ReadAgain("paging-loop", "The API refused the saved position.", "Run again.") from error
            if not isinstance(error, Refused) or error.status not in _PAST_THE_END or not self.progress.pages:
                raise
            step = await self._end_at_refusal(error)
        self._is_resuming = False
        self.progress = step.progress
        return step

    def guesses(self, most: int) -> list[Position]:
        paging, now = self._paging, self.progress
        if now.stopped_because:
            return []
        positions = [now.at]
        if isinstance(paging, Counted) and isinstance(at := now.at, int) and now.longest_page:
            room = [paging.max_rows - now.reached] if paging.max_rows else []
            if (owed := totals.rows_owed(paging, now)) is not None:
                room.append(owed)
            while len(positions) < most and all(len(positions) * now.longest_page < rows for rows in room):
                positions.append(at := paging.after(at, now.longest_page))
        return positions

    async def _judge(self, page: Page) -> Step:
        paging, before = self._paging, self.progress
        now = totals.note_totals(paging, before, page)
        more = as_flag(page.value(paging.has_more)) if paging.has_more else None
        self._refuse_non_rows(page, now, more)
        if now.covered < now.reached:
            return self._step_back(now)
        self._refuse_unkeyed_shift(page, now)
        if self._guard.repeats(page):
            return await self._end_at_repeat(page, now)

        count = len(page.rows)
        is_short = count < (before.longest_page or paging.size or 0)
        self._ahead.adapt(page, is_full=not is_short)
        now = replace(
            now,
            reached=now.reached + count,
            covered=max(now.covered, now.reached + count),
            pages=now.pages + 1,
            longest_page=max(now.longest_page, count),
            was_short=is_short,
            first_digest=now.first_digest or (page.digest if count else ""),
            last_digest=page.digest if count else "",
        )
        now = self._count_on(page, now, more) if isinstance(paging, Counted) else self._follow(paging, page, now, more)
        if now.stopped_because is None or (paging.max_rows and now.reached == paging.max_rows):
            totals.check_window(paging, now)
        self._last_page = page
        return Step(page, now)

    def _count_on(self, page: Page, now: Progress, more: bool | None) -> Progress:
        paging = self._paging
        assert isinstance(paging, Counted) and isinstance(now.at, int)
        if not page.rows and not more:
            return self._stop(now, "an empty page")
        if not page.rows and not isinstance(paging, ByPage):
            cause = f"{page.response.summary} with no rows, yet says that it has more."
            raise PagingFault(
                "rows-missing", cause, "Check `paging.has_more`. The API may limit how deep a result goes."
            )
        now = replace(now, at=paging.after(now.at, len(page.rows)))
        if more is False:
            return self._stop(now, "the API said there is no more")
        # A full page that meets the total earns one more request, and a total that was passed is plainly wrong.
        if now.was_short and not more and totals.rows_owed(paging, now) == 0:
            return self._stop(now, "the total was met")
        return now

    def _follow(self, paging: ByCursor | ByLink, page: Page, now: Progress, more: bool | None) -> Progress:
        if more is False:
            return self._stop(now, "the API said there is no more")
        following = paging.following(page)
        if following is None:
            self._refuse_lost_pointer(page, now, more)
            return self._stop(now, f"there was no next {paging.type}")
        if self._guard.revisits(now.at, following):
            if (page.rows or more) and not totals.is_met(paging, now):
                raise PagingFault(
                    "paging-loop",
                    f"After {now.pages} pages the API gave a {paging.type} that it gave before, so paging would loop.",
                    "Check `paging.param` and `paging.next`. If the API marks its last page, add `has_more`.",
                )
            return self._stop(now, f"the {paging.type} stood still")
        return replace(now, at=following)

    def _stop(self, now: Progress, ending: str) -> Progress:
        totals.check_total(self._paging, now, ending)
        return replace(now, stopped_because=ending)

    def _refuse_non_rows(self, page: Page, now: Progress, more: bool | None) -> None:
        """A missing list is an empty page only if the rest of the envelope shows that this is not an error."""
        paging = self._paging
        if page.absence:
            goes_on = not isinstance(paging, Counted) and paging.following(page) is not None
            is_vouched_for = totals.is_met(paging, now) or (now.reached and (more is False or goes_on))
            if not is_vouched_for:
                raise page.absence
        if not page.is_list and self._last_page and self._last_page.is_list:
            _refuse_stray_object(page, self._last_page)

    def _refuse_lost_pointer(self, page: Page, now: Progress, more: bool | None) -> None:
        """A misspelled `next` would otherwise look like a table of one page."""
        paging = self._paging
        # A declared total has its own check, and an estimate proves nothing.
        by_totals = not paging.total and paging.total_is == "exact"
        sign = sign_of_next_page(page, by_totals=by_totals) if now.pages == 1 and page.rows else None
        if more or sign:
            assert not isinstance(paging, Counted)
            where = f"at `{paging.next.text}`" if paging.next else "in a `Link` header"
            raise PagingFault(
                "cursor-not-found",
                f"The response shows {sign.found if sign else 'that it has more rows'}, but no {paging.type} {where}.",
                f"Correct `paging.next`, or try `paging: {sign.paging}`." if sign else "Correct `paging.next`.",
            )

    def _step_back(self, now: Progress) -> Step:
        """Rows were deleted, so unread ones may have slid behind our position. The key removes the overlap."""
        paging = self._paging
        assert isinstance(paging, Counted) and isinstance(now.at, int)
        self._steps_back = 1 if now.reached > self._furthest else self._steps_back + 1
        self._furthest = max(self._furthest, now.reached)
        if not self._has_key or self._steps_back > _MOST_STEPS_BACK:
            raise _shifting("fell", has_key=self._has_key)
        # The margin lets the next page absorb a few more deletions, so that a busy table still gets on.
        at, rows = paging.back(now.at, now.reached - now.covered + now.longest_page // 4, max(1, now.longest_page))
        self._ahead.expect([])
        reached = max(0, now.reached - rows) if at > paging.start else 0
        now = replace(now, at=at, reached=reached, was_short=False, first_digest="", last_digest="")
        self._guard.forget_pages()
        return Step(None, now)

    def _refuse_unkeyed_shift(self, page: Page, now: Progress) -> None:
        """With no key to tell them by, rows that new ones pushed onto this page would be stored twice."""
        gained = now.gained - self.progress.gained
        if self._has_key or not gained or not page.rows or not isinstance(self._paging, Counted):
            return
        last_rows = self._last_page.rows if self._last_page else []
        if self._paging.total_is == "exact" and (gained > len(last_rows) or page.rows[0] in last_rows):
            raise _shifting("rose", has_key=False)

    async def _end_at_repeat(self, page: Page, now: Progress) -> Step:
        paging = self._paging
        if self._is_resuming and page.digest == now.first_digest and now.pages > 1:
            raise ReadAgain("paging-loop", "The API no longer knows the saved position.", "Run again.")
        is_counted = isinstance(paging, Counted) and not totals.is_unmet(paging, now)
        is_last_again = page.digest == now.last_digest and now.pages > 1
        if totals.is_met(paging, now) and (now.pages > 1 or totals.rows_owed(paging, now) == 0):
            return Step(None, self._stop(now, "the total was met"))
        if is_counted and (now.was_short or (is_last_again and await self._next_agrees(page.digest))):
            return Step(None, self._stop(now, "the API repeated a page past the end"))
        if now.pages == 1:
            raise PagingFault(
                "paging-loop",
                "Page two is the same as page one, so paging would loop: the API ignores the paging parameter.",
                "Check `paging.param`. If the API gives all its rows at once, write `paging: none`.",
            )
        raise PagingFault(
            "paging-loop",
            f"Page {now.pages + 1} is the same as an earlier one, so paging would loop.",
            "Check `paging`. The API may limit how deep a result goes.",
        )

    async def _end_at_refusal(self, refusal: Refused) -> Step:
        paging, now = self._paging, self.progress
        ending = f"a {refusal.status} past the end"
        if totals.is_met(paging, now):
            return Step(None, self._stop(now, ending))
        # A cursor or a link that the API gave was a promise of a page, so its refusal is no end.
        if not isinstance(paging, Counted) and not (paging.next and paging.next.area == "last"):
            raise refusal
        if paging.has_more and self._last_page and as_flag(self._last_page.value(paging.has_more)):
            raise refusal
        if now.was_short or totals.is_unmet(paging, now):
            return Step(None, self._stop(now, ending))
        if refusal.status != 400 and await self._next_agrees(None):
            return Step(None, self._stop(now, ending))
        raise PagingFault(
            "end-unclear",
            f"{refusal.cause} That came after a full page, so rows may be missing after the first {now.reached:,}.",
            f"Add `total` or `has_more` to `paging`. If it ends so, add `stop_when: [code={refusal.status}]`.",
        )

    async def _next_agrees(self, digest: str | None) -> bool:
        """Whether the position after this one is past the end too."""
        if not isinstance(self._paging, Counted) or not isinstance(at := self.progress.at, int):
            return False
        try:
            page = await self._ahead.take(self._paging.after(at, self.progress.longest_page))
        except Refused as refusal:
            return refusal.status in (404, 416)
        return not page.absence and (not page.rows or page.digest == digest)


def _refuses_position(error: SourceError) -> bool:
    if isinstance(error, Refused):
        return error.status not in (401, 403)
    return error.code in ("error-body", "rows-not-found")


def _refuse_stray_object(page: Page, last_page: Page) -> None:
    """Some APIs give a lone row without its list. An object that shares little with the rows is not one."""
    members = page.document.open(page.rows[0])
    like = last_page.document.open(last_page.rows[-1]) if last_page.rows else members
    if not isinstance(like, dict) or 2 * len(members.keys() & like.keys()) <= len(members.keys() | like.keys()):
        said = page.response.quote(", ".join(members))
        cause = f"{page.response.summary} with an object in place of the list of rows. Its fields are: {said}."
        raise SourceError("error-body", cause, "The API may be reporting an error. Run again later.")


def _shifting(how: str, *, has_key: bool) -> ReadAgain:
    return ReadAgain(
        "rows-shifting",
        f"The API's total {how} while it was read, so rows moved between pages.",
        "Page by cursor, or run when the data is quieter." if has_key else "Add `key`, so that rows can be told apart.",
    )
