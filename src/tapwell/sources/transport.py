"""One request on the wire: proxies, certificates, timeouts, decompression and the size limit."""

import os
import ssl
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from tapwell.core.errors import SourceError
from tapwell.core.secrets import Mask
from tapwell.sources.request import Origin, Request, origin_of
from tapwell.sources.response import Garbled, Response, describe

MAX_RESPONSE_BYTES = 256 * 2**20
# `timeout` bounds each silence. This many of them bound a response that only trickles.
TIMEOUTS_PER_RESPONSE = 10
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_LONGEST_HEADER_BYTES = 65536


class Transport:
    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "tapwell", "Accept": "application/json, */*;q=0.5"},
            read_bufsize=2**20,
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        # aiohttp's own `trust_env` would also send credentials from ~/.netrc, and costs a thread hop a request.
        self._proxy_for = cache(self._find_proxy)

    async def close(self) -> None:
        await self._session.close()

    async def send(self, request: Request, timeout_seconds: float) -> Response:
        origin, headers, content = origin_of(request.url), dict(request.headers), request.content()
        if content and not any(name.lower() == "content-type" for name in headers):
            headers["Content-Type"] = content[1]
        timeout = aiohttp.ClientTimeout(
            total=timeout_seconds * TIMEOUTS_PER_RESPONSE, connect=timeout_seconds, sock_read=timeout_seconds
        )
        try:
            async with self._session.request(
                request.method,
                _wire_url(request.url),
                headers=headers,
                data=content[0] if content else None,
                allow_redirects=False,
                timeout=timeout,
                proxy=self._proxy_for(origin),
                ssl=_trusted(*map(os.environ.get, _CA_VARIABLES)) if origin[0] == "https" else True,
            ) as answer:
                body = await self._read(request, answer)
                return Response(request, answer.status, answer.headers, body, answer.charset, self._mask)
        except aiohttp.ClientSSLError as error:
            raise SourceError(
                "tls-failed",
                f"{describe(request, self._mask)} found no secure connection: {error}.",
                "If the API uses a private certificate authority, name its file in SSL_CERT_FILE.",
            ) from error
        except TimeoutError as error:
            raise Garbled(
                "timeout",
                f"{describe(request, self._mask)} got no whole answer in time (`timeout` is {timeout_seconds:g} s).",
                "Run again later, or raise `timeout`.",
            ) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Garbled(
                "connection-failed",
                f"{describe(request, self._mask)} failed: {self._mask.hide(str(error))[:300] or type(error).__name__}.",
                "Check `base_url` and the network, and run again.",
            ) from error

    async def _read(self, request: Request, answer: aiohttp.ClientResponse) -> bytes:
        chunks, size = [], 0
        if (answer.content_length or 0) <= MAX_RESPONSE_BYTES:
            while size <= MAX_RESPONSE_BYTES and (chunk := await answer.content.readany()):
                chunks.append(chunk)
                size += len(chunk)
            if size <= MAX_RESPONSE_BYTES:
                return b"".join(chunks)
        raise SourceError(
            "response-too-large",
            f"The answer to {describe(request, self._mask)} is larger than the limit of {MAX_RESPONSE_BYTES >> 20} MB.",
            "Ask for smaller pages with `paging`.",
        )

    def _find_proxy(self, origin: Origin) -> URL | None:
        scheme, host, port = origin
        proxies = getproxies()
        address = proxies.get(scheme) or proxies.get("all")
        if not address or proxy_bypass(f"{host}:{port}"):
            return None
        proxy = URL(address if "://" in address else f"http://{address}")
        self._mask.add(proxy.password or "")
        if proxy.scheme not in ("http", "https"):
            raise SourceError(
                "proxy-invalid", f"The proxy is a {proxy.scheme} one.", f"Name an http proxy in {scheme.upper()}_PROXY."
            )
        return proxy


def _wire_url(url: str) -> URL:
    given = URL(url, encoded=True)
    return given if url.isascii() else given.with_host(given.raw_host or "")  # Spells the host by IDNA.


@cache
def _trusted(*ca_files: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for file in set(filter(None, ca_files)):
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(file) else "cafile": file})
        except OSError as error:
            raise SourceError(
                "tls-failed",
                f"The certificates in {file} cannot be read: {error}.",
                f"Check {', '.join(_CA_VARIABLES)}.",
            ) from error
    return context
