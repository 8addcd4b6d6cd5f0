"""One template in sandboxed Jinja."""

from typing import Any
from urllib.parse import quote

from jinja2 import StrictUndefined, TemplateError, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tapwell.core.errors import DefinitionError, propose
from tapwell.core.secrets import Secrets
from tapwell.core.templates import Context, encode_json, to_text


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja tries attributes first, which would make `vars.items` a method.
        return self.getitem(obj, attribute) if isinstance(obj, dict | Secrets) else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Secrets):
            return obj.read(argument).reveal()
        if isinstance(obj, dict) and argument not in obj:
            return self.undefined(hint=f"`{argument}` has no value. {propose(str(argument), obj)}")
        return super().getitem(obj, argument)


class _WholePath(str):
    """Text marked `| path`: its slashes stay slashes."""


def _defined(value: Any) -> Any:
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    return value


def _segment(value: Any) -> str:
    if isinstance(value, _WholePath):
        return value
    text = to_text(_defined(value))
    # Servers and proxies resolve dot segments, also when they are percent-encoded.
    if text in (".", ".."):
        raise ValueError(f"{text!r} cannot be a segment of a path")
    return quote(text, safe="")


def _masked(value: Any, secrets: Secrets) -> Any:
    secrets.mask.add(to_text(_defined(value)))
    return value


_SANDBOX = _Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, comment_start_string="\0{#")
_SANDBOX.globals.clear()
_SANDBOX.filters |= {
    "path": lambda value: _WholePath(to_text(_defined(value))),
    "tojson": lambda value: encode_json(_defined(value)).decode(),
    "_text": lambda value: to_text(_defined(value)),
    "_segment": _segment,
    "_masked": _masked,
}


def _filtered(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None)


def _guarded(node: nodes.Expr) -> nodes.Expr:
    """Whatever is computed from a secret is a secret too."""
    if any(name.name == "secret" for name in node.find_all(nodes.Name)):
        return _filtered(node, "_masked", nodes.Name("secret", "load"))
    return node


class _Spelling(NodeTransformer):
    def __init__(self, filter_name: str) -> None:
        self._filter_name = filter_name

    def visit_Output(self, output: nodes.Output) -> nodes.Output:
        output.nodes = [
            part if isinstance(part, nodes.TemplateData) else _filtered(_guarded(part), self._filter_name)
            for part in output.nodes
        ]
        return output


class Expression:
    def __init__(self, text: str, *, is_path: bool) -> None:
        try:
            tree = _SANDBOX.parse(text)
            self.names = meta.find_undeclared_variables(tree)
            only = _only_expression(tree)
            self._keeps_type = only is not None and not is_path
            if only is not None and self._keeps_type:
                tree = nodes.Template([nodes.Assign(nodes.Name("result", "store"), _guarded(only))])
            else:
                tree = _Spelling("_segment" if is_path else "_text").visit(tree)
            self._template = _SANDBOX.from_string(tree.set_lineno(1).set_environment(_SANDBOX))  # type: ignore[arg-type]
        except (TemplateSyntaxError, RecursionError) as error:
            raise DefinitionError(
                "template-invalid",
                f"The template cannot be read: {getattr(error, 'message', 'it nests too deeply')}.",
                "Write it like `{{ vars.name }}`. For literal braces, write `{{ '{{' }}`.",
            ) from error

    def render(self, context: Context) -> Any:
        if unknown := sorted(self.names - context.keys()):
            raise DefinitionError(
                "template-invalid", f"`{unknown[0]}` is not a name that can be used here.", propose(unknown[0], context)
            )
        try:
            if self._keeps_type:
                value = _defined(self._template.make_module(dict(context)).__dict__["result"])
                encode_json(value)  # Refuses what no request can hold, such as a method.
                return value
            return self._template.render(context)
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise DefinitionError(
                "template-invalid", f"The template cannot be filled in: {error}", "Correct it, or define the name."
            ) from error


def _only_expression(tree: nodes.Template) -> nodes.Expr | None:
    match tree.body:
        case [nodes.Output(nodes=[only])] if not isinstance(only, nodes.TemplateData):
            return only
    return None
