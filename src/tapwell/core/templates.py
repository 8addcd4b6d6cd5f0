"""Values of a definition that may hold `{{ ... }}`. What a template puts out is never expanded again."""

from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

import msgspec

from tapwell.core.errors import DefinitionError, KeyPath

Context = Mapping[str, Any]
Render = Callable[[Context], Any]

encode_json = msgspec.json.Encoder(decimal_format="number").encode


def to_text(value: Any) -> str:
    """A value as it is spelled in a URL, a header or a form."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    return "" if value is None else encode_json(value).decode()


class Template:
    """Text, or any nesting of lists and mappings that holds text. `at` is where it stands in its definition."""

    def __init__(self, value: Any, at: KeyPath, *, is_path: bool = False) -> None:
        self.names: set[str] = set()
        self._is_path = is_path
        self.render = self._compile(value, at)

    def _compile(self, value: Any, at: KeyPath) -> Render:
        if isinstance(value, dict):
            members = {key: self._compile(member, (*at, key)) for key, member in value.items()}
            return lambda context: {key: render(context) for key, render in members.items()}
        if isinstance(value, list | tuple):
            items = [self._compile(item, (*at, index)) for index, item in enumerate(value)]
            return lambda context: [render(context) for render in items]
        if not isinstance(value, str) or not ("{{" in value or "{%" in value):
            return lambda _: value

        from tapwell.core.jinja import Expression  # Jinja takes 35 ms to import, and many sources need none.

        try:
            expression = Expression(value, is_path=self._is_path)
        except DefinitionError as error:
            error.at = at
            raise
        self.names |= expression.names

        def render(context: Context) -> Any:
            try:
                return expression.render(context)
            except DefinitionError as error:
                error.at = at
                raise

        return render
