"""One endpoint of a table: its request at any position, and its pages."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

from tapwell.core.places import Path, ResponsePlace
from tapwell.core.templates import Context, Template
from tapwell.sources.client import Client, Tally
from tapwell.sources.page import Page, read_page
from tapwell.sources.paging.kinds import AnyPaging, ByLink, Paged, Position
from tapwell.sources.paging.progress import Progress
from tapwell.sources.paging.walk import Step, walk
from tapwell.sources.request import Request, join_url


@dataclass(frozen=True)
class Endpoint:
    method: str
    base_url: str
    path: Template
    params: dict[str, Template]
    headers: dict[str, Template]
    body: Template
    form: Template
    rows: ResponsePlace | None
    paging: AnyPaging | None
    timeout_seconds: float

    @property
    def template_names(self) -> set[str]:
        templates = [self.path, self.body, self.form, *self.params.values(), *self.headers.values()]
        return {name for template in templates for name in template.names}

    def first_request(self, context: Context) -> Request:
        return self.request(context, self.paging.first() if isinstance(self.paging, Paged) else None)

    def request(self, context: Context, at: Position) -> Request:
        paging = self.paging if isinstance(self.paging, Paged) else None
        context = {**context, **paging.values(at)} if paging else context
        url = join_url(self.base_url, self.path.render(context))
        request = Request(self.method, url, body=self.body.render(context), form=self.form.render(context))
        request = request.with_headers(_render(self.headers, context)).with_params(_render(self.params, context))
        request = paging.place(request, at) if paging else request
        if isinstance(paging, ByLink) and at is not None:
            request = self._with_secret_params(request, context)
        return request

    def _with_secret_params(self, request: Request, context: Context) -> Request:
        """APIs leave the key out of their links. The client takes it off again for a host that may not have it."""
        secret = {name: value for name, value in self.params.items() if "secret" in value.names}
        return request.with_params(_render(secret, context)) if secret else request

    def pages(
        self, client: Client, context: Context, tally: Tally, *, key: Sequence[Path], saved: Progress | None
    ) -> AsyncGenerator[Step]:
        async def fetch(at: Position) -> Page:
            return await client.fetch(
                self.request(context, at),
                lambda response: read_page(response, self.rows),
                timeout_seconds=self.timeout_seconds,
                tally=tally,
            )

        return walk(self.paging, fetch, client, key=key, saved=saved)


def _render(templates: dict[str, Template], context: Context) -> dict[str, Any]:
    return {name: template.render(context) for name, template in templates.items()}
