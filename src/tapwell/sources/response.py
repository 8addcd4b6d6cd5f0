"""What came back, and how it is described in a message."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urldefrag, urljoin

from multidict import CIMultiDictProxy

from tapwell.core.errors import SourceError, SourceUnavailable
from tapwell.core.secrets import Mask
from tapwell.records.document import Document, NotJson
from tapwell.sources.request import Request, escape_url

_LINK = re.compile(r'<([^>]*)>((?:"(?:[^"\\]|\\.)*"|[^,"<])*)')
_LINK_PARAMETER = re.compile(r';\s*([^\s=;]+)\s*(?:=\s*("(?:[^"\\]|\\.)*"|[^\s;]*))?')


class Garbled(SourceUnavailable):
    """An answer that may be whole next time, so the request is worth repeating."""


class Refused(SourceError):
    def __init__(self, code: str, cause: str, mend: str, status: int = 0) -> None:
        super().__init__(code, cause, mend)
        self.status = status


@dataclass
class Response:
    request: Request  # The last one, where there were redirects.
    status: int
    headers: CIMultiDictProxy[str]
    body: bytes
    charset: str | None
    mask: Mask

    @cached_property
    def utf8(self) -> bytes:
        if self.charset and self.charset.lower() not in ("utf-8", "utf8"):
            return self.body.decode(self.charset).encode().removeprefix(BOM_UTF8)
        return self.body.removeprefix(BOM_UTF8)

    @cached_property
    def document(self) -> Document:
        try:
            return Document(self.utf8)
        except (NotJson, UnicodeError, LookupError) as error:
            start = self.body.lstrip()[:1]
            found = {b"": "an empty body", b"<": "an HTML or XML page"}.get(start, f"text that is not JSON ({error})")
            raise Garbled(
                "response-invalid",
                f"{self.summary} and {found}.",
                "Check `base_url`, `path` and `auth`. If they are right, the API is in trouble: run again later.",
            ) from error

    @property
    def summary(self) -> str:
        return f"{describe(self.request, self.mask)} answered {self.status}"

    def quote(self, text: str) -> str:
        """Text from the API, fit for a message. It is masked before it is cut, or half a secret would show."""
        words = " ".join(self.mask.hide(text).split())
        return "".join(letter for letter in words[:300] if letter.isprintable()) + ("..." if len(words) > 300 else "")

    def resolve(self, link: str) -> str:
        return escape_url(urldefrag(urljoin(self.request.url, link.strip())).url)

    def next_link(self) -> str | None:
        """The target of `rel="next"`, by RFC 8288."""
        for target, parameters in _LINK.findall(", ".join(self.headers.getall("Link", ()))):
            relations = [value for name, value in _LINK_PARAMETER.findall(parameters) if name.lower() == "rel"]
            if relations and "next" in relations[0].strip("\"'").lower().split():
                return str(target)
        return None


def describe(request: Request, mask: Mask) -> str:
    url = mask.hide(request.url)
    return f"{request.method} {url[:300]}{'...' if len(url) > 300 else ''}"
