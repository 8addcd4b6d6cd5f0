"""A project's files, as they are at this moment."""

from collections.abc import Callable, Mapping
from datetime import UTC
from functools import cache, partial
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from tapwell.core.errors import DefinitionError, propose
from tapwell.core.secrets import Secrets
from tapwell.core.templates import Template, to_text
from tapwell.destinations.adapter import Destination, TableName
from tapwell.destinations.duck import DuckDestination
from tapwell.project.definitions import ProjectSettings, check_name
from tapwell.project.planning import Source, SourcePlanner, select
from tapwell.project.yaml_file import YamlFile
from tapwell.runs.plan import TablePlan

SETTINGS_FILE = "tapwell.yaml"
_RESERVED_SCHEMAS = ("_tapwell", "information_schema", "pg_catalog", "system", "temp", "tapwell_destination")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.secrets = Secrets()
        self._file = YamlFile(root / SETTINGS_FILE, SETTINGS_FILE)
        self.settings = self._file.read(ProjectSettings)

    def destination(self, name: str) -> Destination:
        addresses = {"default": "data.duckdb"} | self.settings.destinations
        if name not in addresses:
            raise DefinitionError("name-unknown", f"There is no destination `{name}`.", propose(name, addresses))
        with self._file.locating(("destinations", name)):
            address = to_text(Template(addresses[name], ()).render({"secret": self.secrets}))
            if "://" in address or not address.endswith(".duckdb"):
                code = "not-built" if address.startswith("postgres") else "value-invalid"
                cause = f"The destination `{name}` is not a DuckDB file, the only kind in this version."
                raise DefinitionError(code, cause, "Give a path that ends in `.duckdb`.")
        return DuckDestination(self.root / Path(address).expanduser(), self.settings.timezone)

    def sources(self) -> dict[str, Callable[[], Source]]:
        """A file is read only when it is asked for, so a mistake in one source does not block another."""
        found: dict[str, Callable[[], Source]] = {}
        for path in sorted((self.root / "sources").glob("[!.]*")):
            if path.suffix.lower() in (".yaml", ".yml"):
                if path.stem.lower() in map(str.lower, found):
                    cause = f"sources/{path.name}:1: Another file also defines the source `{path.stem}`."
                    raise DefinitionError("value-invalid", cause, "Rename or remove one of the two.")
                found[path.stem] = cache(partial(_read_source, path))
        return found

    def whereabouts(self, name: str) -> tuple[TableName, Destination]:
        """Where `SOURCE.TABLE` is stored. Unlike a plan, this needs none of the source's secrets."""
        (source, table), *_ = select(self.sources(), (name,))
        return TableName(source.name, table), self.destination(source.setting(table, "destination")[0])

    def plans(self, names: tuple[str, ...], overrides: Mapping[str, Any]) -> list[TablePlan]:
        tables = select(self.sources(), names)
        if not tables:
            raise DefinitionError("name-unknown", "The project has no sources.", "Write one in `sources/NAME.yaml`.")
        known = [name for source, _ in tables for name in source.settings.vars]
        for name in overrides.keys() - known:
            mend = propose(name, known) if known else "Give it a default under `vars` in the source."
            raise DefinitionError("name-unknown", f"No source here has `{name}` among its `vars`.", mend)
        timezone = UTC if self.settings.timezone == "UTC" else ZoneInfo(self.settings.timezone)
        planner = cache(
            partial(
                SourcePlanner,
                secrets=self.secrets,
                overrides=overrides,
                timezone=timezone,
                destination=self.destination,
            )
        )
        try:
            return [planner(source).plan(table) for source, table in tables]
        except DefinitionError as error:
            raise self.secrets.mask.hide_in(error) from None


def _read_source(path: Path) -> Source:
    label = f"sources/{path.name}"
    try:
        if check_name(path.stem).lower() in _RESERVED_SCHEMAS:
            raise ValueError("the database keeps that name for itself")
    except ValueError as error:
        cause = f"{label}:1: The file's name cannot name a source: {error}."
        raise DefinitionError("value-invalid", cause, "Rename the file.") from error
    return Source(path.stem, YamlFile(path, label))
