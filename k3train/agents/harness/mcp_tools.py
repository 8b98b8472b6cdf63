"""The tools of an MCP server. Each worker process keeps one connection, which its episodes share."""

import atexit
import base64
import contextlib
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

from k3train.agents.harness.base import Agent, Module
from k3train.agents.tools import Picture, Tool, ToolError, declaration

_INVALID_ARGUMENTS = -32602


@functools.cache
def _tools(server: str | tuple[str, ...]) -> list[Tool]:
    import mcp
    from anyio.from_thread import start_blocking_portal

    atexit.register((stack := contextlib.ExitStack()).close)
    portal = stack.enter_context(start_blocking_portal())
    where = (
        server
        if isinstance(server, str)
        else mcp.StdioServerParameters(command=server[0], args=[*server[1:]])
    )
    client = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(where)))

    def call(name: str, /, **arguments: Any) -> Any:
        try:
            result = portal.call(client.call_tool, name, arguments)
        except mcp.MCPError as error:
            if error.code != _INVALID_ARGUMENTS:
                raise
            raise ToolError(str(error)) from None
        parts = [
            Picture(base64.b64decode(x.data), x.mime_type)
            if x.type == "image"
            else getattr(x, "text", f"[{x.type}]")
            for x in result.content
        ]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolError(text)
        return parts if any(isinstance(part, Picture) for part in parts) else text

    pages = [portal.call(client.list_tools)]
    while pages[-1].next_cursor:
        pages.append(portal.call(functools.partial(client.list_tools, cursor=pages[-1].next_cursor)))
    return [
        Tool(declaration(x.name, x.description or "", x.input_schema), functools.partial(call, x.name), True)
        for page in pages
        for x in page.tools
    ]


class Mcp(Module):
    """From the `command` that starts a server, or its `url`. The server is not in a sandbox."""

    def __init__(self, command: Sequence[str] = (), url: str = "", only: Sequence[str] = ()) -> None:
        if isinstance(command, str) or isinstance(only, str) or bool(command) == bool(url):
            raise ValueError("give either url, or command as a list of words; only is a list of names")
        if not importlib.util.find_spec("mcp"):
            raise ValueError("it needs the agents extra: pip install 'k3train[agents]'")
        self._server, self._only = url or tuple(map(str, command)), set(only)

    def tools(self, agent: Agent) -> list[Tool]:
        found = _tools(self._server)
        if missing := self._only - {x.name for x in found}:
            raise ValueError(f"the MCP server has no tool {min(missing)}")
        return [x for x in found if not self._only or x.name in self._only]
