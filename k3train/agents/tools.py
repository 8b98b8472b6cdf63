"""A tool: how it is declared, how its arguments are checked, and what its result becomes."""

import base64
import dataclasses
import inspect
import json
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

Content = str | list[dict[str, Any]]
"""A message's: text, or OpenAI's parts of text and images."""
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class ToolError(Exception):
    """The model's mistake. It is shown the message, and goes on."""


class Picture(NamedTuple):
    """An image file that the model is to see."""

    content: bytes
    type: str = "image/png"


def tool(method: Callable) -> Callable:
    """Marks a method as a tool. Its docstring and its arguments' types are what the model is told."""
    method.is_tool = True  # type: ignore[attr-defined]
    return method


def _schema(hint: Any) -> dict[str, Any]:
    if (kind := typing.get_origin(hint) or hint) not in _TYPES:
        raise TypeError(
            f"a tool's argument must be one of {', '.join(x.__name__ for x in _TYPES)}, not {hint}"
        )
    items = typing.get_args(hint) if kind is list else ()
    return {"type": _TYPES[kind]} | ({"items": _schema(items[0])} if items else {})


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    """Only types are checked. A tool that declares more checks that itself."""
    wanted, found = schema.get("type"), _TYPES.get(type(value))
    if wanted in list(_TYPES.values()) and found != wanted and (found, wanted) != ("integer", "number"):
        return False
    return found != "array" or all(_fits(item, schema.get("items", {})) for item in value)


def as_content(result: Any) -> Content:
    """From text, a `Picture`, a list of those, or any JSON value."""
    items = [result] if isinstance(result, Picture) else result
    if not (isinstance(items, list) and any(isinstance(item, Picture) for item in items)):
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return text.encode(errors="replace").decode()
    return [
        {
            "type": "image_url",
            "image_url": {"url": f"data:{x.type};base64,{base64.b64encode(x.content).decode()}"},
        }
        if isinstance(x, Picture)
        else {"type": "text", "text": as_content(x)}
        for x in items
    ]


def text_in(content: Content | None) -> str:
    return (
        "".join(part.get("text", "[image]") for part in content)
        if isinstance(content, list)
        else content or ""
    )


def declaration(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def object_of(properties: dict[str, Any], required: list[str] | None = None) -> dict[str, Any]:
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


@dataclasses.dataclass(frozen=True)
class Tool:
    declared: dict[str, Any]
    """As OpenAI's API takes it; or loosely, as the `TOOLS` of a plain environment may be."""
    function: Callable[..., Any]
    checks_itself: bool = False

    @classmethod
    def of(cls, function: Callable) -> "Tool":
        hints, own = typing.get_type_hints(function), inspect.signature(function).parameters
        required = [name for name, x in own.items() if x.default is x.empty]
        parameters = object_of({name: _schema(hints.get(name, str)) for name in own}, required)
        return cls(declaration(function.__name__, inspect.getdoc(function) or "", parameters), function)

    @property
    def name(self) -> str:
        return self.declared.get("function", self.declared)["name"]

    @property
    def description(self) -> str:
        return self.declared.get("function", self.declared).get("description") or ""

    @property
    def parameters(self) -> dict[str, Any]:
        """A JSON schema."""
        given = self.declared.get("function", self.declared).get("parameters") or {}
        if given.get("type") == "object":
            return {"properties": {}, "required": []} | given
        return object_of({name: {"type": x} if isinstance(x, str) else x for name, x in given.items()})

    def __call__(self, arguments: dict[str, Any]) -> Content:
        properties = self.parameters["properties"]
        for name in () if self.checks_itself else (*self.parameters["required"], *arguments):
            if name not in arguments:
                raise ToolError(f"{self.name} needs the argument {name}")
            if name not in properties:
                raise ToolError(f"{self.name} has no argument {name[:40]}")
            if not _fits(arguments[name], properties[name]):
                raise ToolError(f"{name} must be {json.dumps(properties[name])}")
        return as_content(self.function(**arguments))
