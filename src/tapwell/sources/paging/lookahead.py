"""A cache of guessed positions in front of the walk. A wrong guess is dropped, with any error that it met."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from tapwell.sources.client import Client
from tapwell.sources.page import Page
from tapwell.sources.paging.kinds import Position

_MOST_BYTES_AHEAD = 32 * 2**20


class Lookahead:
    def __init__(self, fetch: Callable[[Position], Awaitable[Page]], client: Client) -> None:
        self.width = 1
        self._fetch = fetch
        self._client = client
        self._guesses: dict[Position, asyncio.Future[Page]] = {}

    async def take(self, at: Position) -> Page:
        return await (self._guesses.pop(at) if at in self._guesses else self._fetch(at))

    def adapt(self, page: Page, *, is_full: bool) -> None:
        """Doubles after a full page, up to this walk's share of what the source allows."""
        share = -(-self._client.pace.width // self._client.walks)
        fitting = _MOST_BYTES_AHEAD // (len(page.response.body) + 1)
        self.width = max(1, min(self.width * 2 if is_full else 1, share, fitting))

    def expect(self, positions: Sequence[Position]) -> None:
        """Starts the first `width` of these. Guesses further on are kept if they are still among them."""
        for at in self._guesses.keys() - set(positions):
            self._guesses.pop(at).cancel()
        for at in positions[: self.width]:
            if at not in self._guesses:
                self._guesses[at] = guess = asyncio.ensure_future(self._fetch(at))
                # Reading the error keeps asyncio from logging one that nobody came for.
                guess.add_done_callback(lambda done: done.cancelled() or done.exception())
