"""All requests to one source: its credentials, redirects, retries and pace."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from tapwell.core.errors import SourceError, SourceUnavailable
from tapwell.core.secrets import Mask
from tapwell.sources.auth import Credential
from tapwell.sources.request import Origin, Request, origin_of
from tapwell.sources.response import Garbled, Refused, Response
from tapwell.sources.retry import Retry, is_passing, is_throttle, told_wait_seconds
from tapwell.sources.transport import Transport

MAX_REDIRECTS = 10
# Any other header may be a credential under a name that we do not know.
_HARMLESS_HEADERS = ("accept", "accept-language", "content-type", "user-agent")

Read = TypeVar("Read")


class Tally(Protocol):
    """Whoever a request is made for."""

    def count_request(self, *, is_retry: bool) -> None: ...
    def announce(self, message: str) -> None: ...


@dataclass(frozen=True)
class Connection:
    homes: Collection[Origin]
    allowed_hosts: Collection[str]
    credential: Credential | None
    retry: Retry
    concurrency: int
    mask: Mask

    def trusts(self, url: str) -> bool:
        scheme, host, port = origin = origin_of(url)
        is_upgrade = (scheme, port) == ("https", 443) and ("http", host, 80) in self.homes
        # A bare host does not allow a step down from https, which would show the credential to the network.
        is_as_safe = scheme == "https" or all(home[0] == "http" for home in self.homes)
        is_allowed = f"{host}:{port}" in self.allowed_hosts or (host in self.allowed_hosts and is_as_safe)
        return origin in self.homes or is_upgrade or is_allowed

    def sign(self, request: Request) -> Request:
        if self.trusts(request.url):
            return request.with_value(self.credential[0], self.credential[1].reveal()) if self.credential else request
        content = request.content()
        if content and self.mask.finds(content[0].decode()):
            raise SourceError(
                "host-not-allowed",
                f"The API points to {origin_of(request.url)[1]}, and the request's body holds a secret.",
                "If that host may have it, add it to `allowed_hosts`.",
            )
        headers = {name: value for name, value in request.headers.items() if name.lower() in _HARMLESS_HEADERS}
        return replace(request, headers=headers).without_params(lambda _, value: self.mask.finds(value))


class Client:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.throttles = 0
        self._transport = Transport(connection.mask)
        self._slots = asyncio.Semaphore(connection.concurrency)
        self._paused_until = 0.0
        self._successes = 0

    async def close(self) -> None:
        await self._transport.close()

    async def fetch(
        self, request: Request, read: Callable[[Response], Read], *, timeout_seconds: float, tally: Tally
    ) -> Read:
        """Tries until `read` accepts an answer. It raises Garbled to ask for another."""
        retry, failures, is_retry, successes = self.connection.retry, 0, False, self._successes
        while True:
            told, throttled = None, False
            try:
                response = await self._exchange(request, timeout_seconds, tally, is_retry=is_retry)
                throttled = is_throttle(response.status, response.headers)
                if throttled or is_passing(response.status):
                    told = told_wait_seconds(response.status, response.headers, time.time())
                    raise _unavailable(response, throttled=throttled)
                if response.status >= 300:
                    raise self._refusal(response)
                result = read(response)
            except Garbled as error:
                # While other requests get through, a throttled one is only waiting its turn.
                failures = 1 if throttled and self._successes > successes else failures + 1
                is_retry, successes = True, self._successes
                if told is not None and told > retry.max_wait:
                    cause = f"{error.cause} It asks for a wait of {told:.0f} s, which is more than `retry.max_wait`."
                    raise SourceUnavailable(error.code, cause, "Run again later, or raise `retry.max_wait`.") from error
                if failures >= retry.attempts:
                    cause = f"{error.cause} It was tried {failures} times." if failures > 1 else error.cause
                    raise SourceUnavailable(error.code, cause, error.mend) from error
                seconds = told or retry.backoff_seconds(failures)
                await self._wait(seconds, error, tally, everyone=throttled or told is not None)
            else:
                self._successes += 1
                return result

    async def _wait(self, seconds: float, why: SourceError, tally: Tally, *, everyone: bool) -> None:
        now = time.monotonic()
        if now >= self._paused_until:
            tally.announce(f"Waiting {seconds:.1f} s: {why.cause}")
            self.throttles += everyone
        if everyone:
            self._paused_until = max(self._paused_until, now + seconds)
        await asyncio.sleep(seconds)

    async def _exchange(self, request: Request, timeout_seconds: float, tally: Tally, *, is_retry: bool) -> Response:
        async with self._slots:
            for hop in range(MAX_REDIRECTS + 1):
                while (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                try:
                    signed = self.connection.sign(request)
                except ValueError as error:
                    cause = f"The API points to {self.connection.mask.hide(request.url)[:300]!r}, but {error}."
                    raise SourceError("link-invalid", cause, "Check `paging.next` and `path`.") from error
                tally.count_request(is_retry=is_retry and not hop)
                response = await self._transport.send(signed, timeout_seconds)
                if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                    return response
                request = _redirected(request, response)
        raise SourceError(
            "link-invalid",
            f"{response.summary}, after {MAX_REDIRECTS} other redirects.",
            "Check `base_url` and `auth`.",
        )

    def _refusal(self, response: Response) -> Refused:
        cause, status = _with_explanation(response), response.status
        if status not in (401, 403):
            return Refused("request-refused", cause, "Check `base_url`, `path` and the request's parameters.", status)
        if self.connection.trusts(response.request.url):
            return Refused("access-denied", cause, "Check `auth`, and what the credential is allowed to read.", status)
        _, host, port = origin_of(response.request.url)
        mend = f'No credential was sent to this other host. If it may have one, add `allowed_hosts: ["{host}:{port}"]`.'
        return Refused("access-denied", cause, mend, status)


def _redirected(request: Request, response: Response) -> Request:
    url = response.resolve(response.headers["Location"])
    if response.status == 303:
        return Request("GET", url, request.headers)
    # RFC 9110 lets a client turn POST into GET after 301 and 302, but that would drop the filters in the body.
    return replace(request, url=url)


def _unavailable(response: Response, *, throttled: bool) -> Garbled:
    if throttled:
        return Garbled("throttled", _with_explanation(response), "Run again later, or lower `concurrency`.")
    return Garbled("source-unavailable", _with_explanation(response), "Run again later.")


def _with_explanation(response: Response) -> str:
    text = response.body[:65536].decode(errors="replace").strip()
    if text.startswith("<") or not text:
        return f"{response.summary}{' with an HTML or XML page' if text else ''}."
    return f"{response.summary}: {response.quote(text).rstrip('.')}."
