"""Three ways to show the same tools."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from k3train.agents.harness.base import Interface
from k3train.agents.tools import Tool, ToolError, declaration, object_of

Call = tuple[str, dict[str, Any]]
_TEXT = {"type": "string"}


class Functions(Interface):
    """Each tool is a function."""


class Dispatcher(Interface):
    """One function takes a tool's name and its arguments."""

    def __init__(self, name: str = "use") -> None:
        self._name = name

    def declare(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [
            declaration(self._name, "Uses a tool.", object_of({"tool": _TEXT, "input": {"type": "object"}}))
        ]

    def describe(self, tools: Sequence[Tool]) -> str:
        def line(tool: Tool) -> str:
            kinds = {name: x.get("type", "any") for name, x in tool.parameters["properties"].items()}
            return f"- {tool.name} {json.dumps(kinds)}: {tool.description}"

        return "\n".join([f"Tools, for {self._name}:", *map(line, tools)]) * bool(tools)

    def decode(self, name: str, arguments: dict[str, Any], tools: Mapping[str, Tool]) -> Call:
        tool, given = arguments.get("tool"), arguments.get("input", {})
        if name != self._name or not isinstance(tool, str) or not isinstance(given, dict):
            raise ToolError(f"call {self._name}, with a tool's name and an object as its input")
        return tool, given

    def encode(self, name: str, arguments: dict[str, Any]) -> Call:
        return self._name, {"tool": name, "input": arguments}


class CommandLine(Interface):
    """One function takes a line, with a shell's quoting. Values other than strings are JSON."""

    def __init__(self, name: str = "terminal") -> None:
        self._name = name

    def declare(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [declaration(self._name, "Runs one of the listed commands.", object_of({"line": _TEXT}))]

    def describe(self, tools: Sequence[Tool]) -> str:
        def line(tool: Tool) -> str:
            flags = (
                f" --{name} {str(x.get('type', 'any')).upper()}"
                for name, x in tool.parameters["properties"].items()
            )
            return f"  {tool.name}{''.join(flags)}\n      {tool.description}"

        return "\n".join(["Commands:", *map(line, tools)]) * bool(tools)

    def decode(self, name: str, arguments: dict[str, Any], tools: Mapping[str, Tool]) -> Call:
        if name != self._name or not isinstance(line := arguments.get("line"), str):
            raise ToolError(f"call {self._name}, with a line")
        try:
            command, *words = shlex.split(line)
            flags = dict(zip(words[::2], words[1::2], strict=True))
        except ValueError:
            raise ToolError("a line is a command and pairs of --NAME VALUE, with closed quotes") from None
        properties, found = tools[command].parameters["properties"] if command in tools else {}, {}
        for flag, text in flags.items():
            is_text = properties.get(key := flag.removeprefix("--"), _TEXT).get("type") == "string"
            try:
                found[key] = text if is_text else json.loads(text)
                json.dumps(found[key], allow_nan=False)
            except (ValueError, RecursionError):
                raise ToolError(f"the value of {flag[:40]} must be JSON") from None
        return command, found

    def encode(self, name: str, arguments: dict[str, Any]) -> Call:
        pairs = ((f"--{key}", x if isinstance(x, str) else json.dumps(x)) for key, x in arguments.items())
        return self._name, {"line": shlex.join([name, *(word for pair in pairs for word in pair)])}
