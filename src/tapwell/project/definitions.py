"""The keys of `tapwell.yaml` and of a source's file."""

import re
from typing import Annotated, Any, ClassVar, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field

from tapwell.core.places import Path, check_header_name
from tapwell.core.settings import (
    Count,
    InRecord,
    InResponse,
    OneOrMany,
    PositiveSeconds,
    Settings,
    Text,
)
from tapwell.destinations.load import Mode
from tapwell.records.names import MAX_NAME_BYTES
from tapwell.sources.auth import Auth
from tapwell.sources.paging.kinds import Paging
from tapwell.sources.retry import Retry


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]*", name) or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name has letters, digits, `_` and `-`, and at most {MAX_NAME_BYTES} bytes")
    return name


def _check_timezone(name: str) -> str:
    try:
        if name != "UTC":  # Which needs no zone files.
            ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError("it must be a time zone such as `Europe/Oslo`") from error
    return name


def _check_key(path: Path) -> Path:
    if path.enters_arrays:
        raise ValueError("a key cannot be inside an array")
    return path


def _check_host(host: str) -> str:
    if not re.fullmatch(r"[\w.:-]+", host):
        raise ValueError("it must be a host or host:port, with no scheme, path or wildcard")
    return host.lower()


class ProjectSettings(Settings):
    """`tapwell.yaml`. It may be empty."""

    not_built = ("store", "on_failure")

    timezone: Annotated[str, AfterValidator(_check_timezone)] = Field(
        "UTC", description="The zone of `today` and `now`, and of times in queries."
    )
    destinations: dict[str, Text] = Field(
        {}, description="Paths that end in `.duckdb`, by name. `default` is `data.duckdb` unless it is set here."
    )


class TableSettings(Settings):
    """A table. Any of these keys, set on the source, is the default of its tables."""

    not_built: ClassVar[tuple[str, ...]] = (
        *("incremental", "history", "parent", "for_each", "deleted_when", "on_delete", "version_field", "columns"),
        *("other_columns", "where", "unnest", "format", "live", "hooks", "schedule", "operation"),
        *("retry_when", "empty_when", "fail_when", "stop_when"),
    )

    path: OneOrMany[Text] | None = Field(None, description="The endpoint, below `base_url`. A list feeds one table.")
    method: Annotated[
        Literal["GET", "POST"], BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
    ] = Field("GET", description="With a `body` or `form`, the default is POST.")
    params: dict[str, Any] = Field({}, description="Query parameters. A list repeats one, and `null` removes one.")
    headers: dict[Annotated[str, AfterValidator(check_header_name)], Any] = Field(
        {}, description="Request headers. `null` removes one that the source sets."
    )
    body: Any = Field(None, description="A JSON body. Text is sent as it is.")
    form: dict[str, Any] | None = Field(None, description="A form body.")
    rows: InResponse | None = Field(None, description='Where the rows are in the response. `"."` is the root.')
    paging: Paging | None = Field(None, description="Left out, a response that shows a next page fails the run.")
    key: OneOrMany[Annotated[InRecord, AfterValidator(_check_key)]] = Field(
        (), description="The field, or list of fields, that tells records apart. A run keeps the last row of each."
    )
    mode: Mode = Field("replace", description="`replace` the table, `append` to it, or `merge` whole rows by `key`.")
    allow_empty: bool = Field(False, description="Whether an empty result may replace a table that has rows.")
    timeout: PositiveSeconds = Field(
        "60s", validate_default=True, description="The longest silence. A whole response may take ten times this."
    )
    destination: str = Field("default", description="One of the `destinations` in `tapwell.yaml`.")


class SourceSettings(TableSettings):
    """`sources/NAME.yaml`: an API and its tables, which are stored in the schema NAME."""

    not_built = (*TableSettings.not_built, "rate_limit", "api", "version", "environment", "spec")

    base_url: Text = Field("", description="What every `path` is below. Credentials go only to its origin.")
    auth: Auth | None = Field(None, description="How to sign in.")
    vars: dict[str, Any] = Field({}, description="Values for `{{ vars.NAME }}`. `--var NAME=VALUE` overrides one.")
    concurrency: Count = Field(16, description="The most requests at once, across all the source's tables.")
    retry: Retry = Field({}, validate_default=True, description="How passing failures are retried.")
    allowed_hosts: OneOrMany[Annotated[Text, AfterValidator(_check_host)]] = Field(
        (), description="Other hosts, or host:port, that links and redirects may take credentials to."
    )
    tables: dict[Annotated[str, AfterValidator(check_name)], TableSettings] = Field(description="The tables, by name.")
