"""What an agent acts on: tools, the state that they keep, and the score that is read from it."""

import types
from collections.abc import Callable, Generator, Mapping
from typing import Any, ClassVar

from k3train.agents.sandbox.base import Backend, Handle, Limits, Sandbox
from k3train.agents.tools import Content, Tool, ToolError, as_content, tool
from k3train.data.formats.messages import read_messages
from k3train.objectives.rl.environment import defines_world

Solution = Generator[tuple[str, dict[str, Any]], Any, str]
"""It yields a tool's name and arguments, is sent each result, and returns the answer."""
_SHOWN = 4000


class World:
    """One episode's. It is made again for each reply, so all that must last is in `state` or the sandbox."""

    limits: ClassVar[Limits] = Limits()
    skills: ClassVar[Mapping[str, str]] = {}
    """Instructions by name, which a harness may let the model look up. A first line says what each is for."""
    answer: str
    """The model's, once it has given one."""

    def __init__(
        self,
        problem: dict[str, Any],
        state: dict[str, Any],
        backend: Callable[[], Backend],
        saved: Handle | None,
    ) -> None:
        self.problem, self.state, self._backend, self.saved = problem, state, backend, saved
        self.opened: Sandbox | None = None

    @property
    def sandbox(self) -> Sandbox:
        """The episode's own, which starts when it is first used."""
        if not self.opened:
            self.opened = self._backend().resume(self.saved) if self.saved else self._backend().start()
        return self.opened

    def fresh_sandbox(self, gpu: bool = False) -> Sandbox:
        """One that the agent has never touched, for a verifier. Close it."""
        return self._backend().start_with_gpu() if gpu else self._backend().start()

    def setup(self) -> Any:
        """Fills the state and the sandbox. It may return the first message, in place of the `prompt`."""

    def opening(self) -> list[dict[str, Any]]:
        given = self.setup() or self.problem["prompt"]
        if isinstance(given, list) and all(isinstance(x, dict) for x in given):
            return read_messages(given)
        return [{"role": "user", "content": as_content(given)}]

    def tools(self) -> list[Tool]:
        names = dict.fromkeys(name for kind in type(self).__mro__[::-1] for name in vars(kind))
        return [Tool.of(getattr(self, x)) for x in names if hasattr(getattr(type(self), x), "is_tool")]

    def score(self, answer: str) -> float:
        """From 0 to 1, once the model has answered. `sandbox` is then a fork."""
        raise NotImplementedError("a world needs a score method")

    def hear(self, reply: dict[str, Any]) -> None:
        """Called with each reply, before its calls are made."""

    def judged(self) -> Any:
        """What the environment's `judge` is given for this episode."""
        return self

    def solve(self) -> Solution:
        """A scripted agent. It is replayed for each step, with no state and no sandbox of its own."""
        raise NotImplementedError("this environment has no solver")


def clipped(text: str, most: int = _SHOWN) -> str:
    left_out = f"\n[{len(text) - most:,} characters are left out]\n"
    return text if len(text) <= most else text[: most // 2] + left_out + text[-most // 2 :]


class Workspace(World):
    """A world whose agent has a shell."""

    @tool
    def shell(self, command: str) -> str:
        """Runs a command in the working folder. There is no network, and only that folder is kept."""
        code, output = self.sandbox.run(command)
        return clipped(output) + f"[exit code {code}]" * bool(code or not output)

    @tool
    def write_file(self, path: str, text: str) -> str:
        """Makes or replaces a file in the working folder."""
        try:
            self.sandbox.write(path, text.encode())
        except (ValueError, OSError) as error:
            raise ToolError(str(error)) from None
        return "Written."

    def file(self, path: str) -> bytes | None:
        """The agent's, if it is there."""
        try:
            return self.sandbox.read(path)
        except FileNotFoundError:
            return None


class PlainWorld(World):
    """An environment file with `verify`, and perhaps `TOOLS` and `run_tool`. Its state is the replies."""

    module: types.ModuleType

    def hear(self, reply: dict[str, Any]) -> None:
        self.state.setdefault("replies", []).append(reply | {"tool_calls": []})

    def _run(self, name: str, arguments: dict[str, Any]) -> Content:
        """The call is kept as the tool gets it, whatever the harness had the model write."""
        replies = self.state["replies"]
        last = next(x for x in reversed(replies) if x["role"] == "assistant")
        last["tool_calls"].append({"type": "function", "function": {"name": name, "arguments": arguments}})
        result = as_content(self.module.run_tool(self.problem, replies, name, arguments))
        replies.append({"role": "tool", "name": name, "content": result})
        return result

    def tools(self) -> list[Tool]:
        def bound(declared: dict[str, Any]) -> Tool:
            made: Tool = Tool(
                declared, lambda **arguments: self._run(made.name, arguments), checks_itself=True
            )
            return made

        return list(map(bound, getattr(self.module, "TOOLS", ())))

    def judged(self) -> list[dict[str, Any]]:
        return self.state["replies"]

    def score(self, answer: str) -> float:
        return self.module.verify(self.problem, self.judged())


def world_of(module: types.ModuleType) -> type[World]:
    return module.WORLD if defines_world(module) else type("PlainWorld", (PlainWorld,), {"module": module})
