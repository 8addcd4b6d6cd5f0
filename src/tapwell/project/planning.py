"""From a source's settings to plans that can run. Every mistake is found here, before any request."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from typing import Any

from tapwell.core.errors import DefinitionError, KeyPath, propose
from tapwell.core.secrets import Secrets
from tapwell.core.templates import Context, Template, encode_json, to_text
from tapwell.destinations.adapter import Destination, TableName
from tapwell.project.definitions import SourceSettings, TableSettings
from tapwell.project.yaml_file import YamlFile
from tapwell.runs.plan import TablePlan, clock_names
from tapwell.sources.client import Connection
from tapwell.sources.endpoint import Endpoint
from tapwell.sources.paging.kinds import ByCursor, ByRange, Counted, Paged
from tapwell.sources.request import Origin, join_url, origin_of

# These change how a table is fetched or stored, not which rows are read, so a stage outlives an edit to them.
_NOT_IN_FINGERPRINT = {"tables", "timeout", "retry", "concurrency", "allow_empty", "mode", "allowed_hosts"}


class Source:
    def __init__(self, name: str, file: YamlFile) -> None:
        self.name, self.file = name, file
        self.settings = file.read(SourceSettings)
        with file.locating():
            if not self.settings.tables:
                raise DefinitionError("key-missing", "`tables` is empty.", "Add a table with a `path`.", ("tables",))
            folded = [table.lower() for table in self.settings.tables]
            for table in self.settings.tables:
                if folded.count(table.lower()) > 1:
                    cause = f"Two tables are named `{table}` but for letter case, which the database ignores."
                    raise DefinitionError("value-invalid", cause, "Rename one.", ("tables", table))

    def setting(self, table: str, key: str) -> tuple[Any, KeyPath]:
        """A table's value for a key, and where it was written."""
        own = self.settings.tables[table]
        if key in self.settings.model_fields_set - own.model_fields_set:
            return getattr(self.settings, key), (key,)
        return getattr(own, key), ("tables", table, key)


class SourcePlanner:
    def __init__(
        self,
        source: Source,
        *,
        secrets: Secrets,
        overrides: Mapping[str, Any],
        timezone: tzinfo,
        destination: Callable[[str], Destination],
    ) -> None:
        self._source, self._settings = source, source.settings
        self._timezone, self._destination = timezone, destination
        self._clock = clock_names(datetime.now(UTC), timezone)
        with source.file.locating():
            own = {name: value for name, value in self._settings.vars.items() if name not in overrides}
            filled = Template(own, ("vars",)).render({"secret": secrets, **self._clock})
            self._names: Context = {"secret": secrets, "vars": filled | dict(overrides)}
            self._base_url = self._fill(self._settings.base_url, ("base_url",))
            self._connection = self._connect(secrets)

    def _fill(self, text: str, at: KeyPath) -> str:
        return to_text(Template(text, at).render(self._names))

    def _connect(self, secrets: Secrets) -> Connection:
        settings, auth = self._settings, self._settings.auth
        credential = None
        if auth:
            credential = auth.credential(lambda key: self._fill(getattr(auth, key), ("auth", key)), secrets.mask)
        if self._base_url:
            homes = {_origin(self._base_url, ("base_url",))}
        else:
            homes = {self._origin_of_path(name, path) for name in settings.tables for path in self._paths(name)}
        return Connection(homes, settings.allowed_hosts, credential, settings.retry, settings.concurrency, secrets.mask)

    def _origin_of_path(self, table: str, path: str) -> Origin:
        origin = "/".join(path.split("?")[0].split("/")[:3])
        if "://" not in origin or "{" in origin:
            raise DefinitionError("key-missing", "The source lacks `base_url`.", "Add `base_url: https://...`.")
        return _origin(origin, self._source.setting(table, "path")[1])

    def _paths(self, table: str) -> tuple[str, ...]:
        paths, at = self._source.setting(table, "path")
        if not paths:
            raise DefinitionError("key-missing", f"The table `{table}` lacks `path`.", "Add `path: /...`.", at)
        if len(set(paths)) < len(paths):
            raise DefinitionError("value-invalid", "`path` names one endpoint twice.", "Remove one of the two.", at)
        return paths  # type: ignore[no-any-return]

    def _merged(self, table: str, key: str) -> dict[str, Template]:
        fold = str.lower if key == "headers" else str
        merged: dict[str, tuple[str, Template]] = {}
        for holder, at in ((self._settings, (key,)), (self._settings.tables[table], ("tables", table, key))):
            for name, value in getattr(holder, key).items():
                if key == "headers" and name.lower() == "authorization" and isinstance(value, str):
                    self._connection.mask.add(self._fill(value, (*at, name)).split(" ")[-1])
                merged[fold(name)] = name, Template(value, (*at, name))
        return dict(merged.values())

    def plan(self, table: str) -> TablePlan:
        with self._source.file.locating(("tables", table)):
            own = self._settings.tables[table]
            values = {key: self._source.setting(table, key)[0] for key in TableSettings.model_fields}
            settings = own.model_copy(update=values)
            self._check(table, settings)
            endpoints = [self._endpoint(table, settings, number) for number in range(len(self._paths(table)))]
            with self._source.file.locating(self._source.setting(table, "destination")[1]):
                destination = self._destination(settings.destination)
            plan = TablePlan(
                name=TableName(self._source.name, table),
                connection=self._connection,
                endpoints=endpoints,
                names=self._names,
                timezone=self._timezone,
                key=settings.key,
                mode=settings.mode,
                allow_empty=settings.allow_empty,
                destination=destination,
                fingerprint="",
            )
            return replace(plan, fingerprint=self._fingerprint(plan))

    def _check(self, table: str, settings: TableSettings) -> None:
        def refuse(key: str, code: str, cause: str, mend: str) -> DefinitionError:
            return DefinitionError(code, cause, mend, self._source.setting(table, key)[1])

        if settings.mode == "merge" and not settings.key:
            raise refuse("mode", "key-missing", "`mode: merge` needs a `key`.", "Add one, as in `key: id`.")
        if settings.body is not None and settings.form is not None:
            raise refuse("form", "value-invalid", "A request has a `body` or a `form`, not both.", "Remove one.")
        if settings.rows and settings.rows.area != "body":
            mend = f"For a field of that name, write `rows: body.{settings.rows.text}`."
            raise refuse("rows", "value-invalid", "`rows` must be a place in the body.", mend)

    def _endpoint(self, table: str, settings: TableSettings, number: int) -> Endpoint:
        paths, paths_at = self._source.setting(table, "path")
        places = [getattr(settings.paging, key, None) for key in ("param", "size_param", "end_param")]
        has_body = settings.body is not None or settings.form is not None or any(p and p.area == "body" for p in places)
        names_method = "method" in self._settings.model_fields_set | self._settings.tables[table].model_fields_set
        endpoint = Endpoint(
            method="POST" if has_body and not names_method else settings.method,
            base_url=self._base_url,
            path=Template(paths[number], (*paths_at, number), is_path=True),
            params=self._merged(table, "params"),
            headers=self._merged(table, "headers"),
            body=Template(*self._source.setting(table, "body")),
            form=Template(*self._source.setting(table, "form")),
            rows=settings.rows,
            paging=settings.paging,
            timeout_seconds=settings.timeout,
        )
        if isinstance(settings.paging, Paged):
            _check_paging_is_sent(settings.paging, endpoint.template_names, self._source.setting(table, "paging")[1])
        return endpoint

    def _fingerprint(self, plan: TablePlan) -> str:
        """Building the first requests also finds unknown names, missing secrets and values that cannot be sent."""
        # The stage pins the clock itself.
        context = plan.context(datetime(2000, 1, 1, tzinfo=UTC))
        requests = [endpoint.first_request(context) for endpoint in plan.endpoints]
        for request in requests:
            _origin(request.url, self._source.setting(plan.name.table, "path")[1])
        with self._source.file.locating(("auth",)):
            signed = [self._connection.sign(request) for request in requests]
        data = self._source.file.data
        written = {
            key: value
            for key, value in (data | data["tables"][plan.name.table]).items()
            if key not in _NOT_IN_FINGERPRINT
        }
        return hashlib.sha256(encode_json(written) + repr(signed).encode(errors="replace")).hexdigest()


def _origin(url: str, at: KeyPath) -> Origin:
    try:
        return origin_of(join_url(url, ""))
    except ValueError as error:
        raise DefinitionError("value-invalid", f"`{at[-1]}` is not valid: {error}.", "Correct it.", at) from error


def _check_paging_is_sent(paging: Paged, used: set[str], at: KeyPath) -> None:
    needs = {"param": paging.template_names[0]} if isinstance(paging, Counted | ByCursor) else {}
    needs |= {"end_param": "end"} if isinstance(paging, ByRange) else {}
    for key, name in needs.items():
        if getattr(paging, key) is None and name not in used:
            cause = f"`paging` has no `{key}`, and the request does not hold `{{{{ {name} }}}}`."
            raise DefinitionError("key-missing", cause, f"Add `{key}`, with the name that the API expects.", at)


def select(sources: Mapping[str, Callable[[], Source]], names: tuple[str, ...]) -> list[tuple[Source, str]]:
    """The tables that `SOURCE` and `SOURCE.TABLE` names stand for; all of them, if there are no names."""
    chosen: dict[tuple[str, str], Source] = {}
    for name in names or sources:
        source_name, _, table = name.partition(".")
        if source_name not in sources:
            raise DefinitionError("name-unknown", f"There is no source `{source_name}`.", propose(source_name, sources))
        source = sources[source_name]()
        if table and table not in source.settings.tables:
            cause = f"The source `{source_name}` has no table `{table}`."
            raise DefinitionError("name-unknown", cause, propose(table, source.settings.tables))
        chosen |= {(source_name, each): source for each in ([table] if table else source.settings.tables)}
    return [(source, table) for (_, table), source in chosen.items()]
