"""What a module of a harness may do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from k3train.agents.tools import Tool

if TYPE_CHECKING:
    from k3train.agents.episode import Episode

Message = dict[str, Any]


@dataclasses.dataclass
class Agent:
    """The main one, or one that a module has asked something."""

    messages: list[Message]
    """Without the system's, which the modules write for each new context."""
    task: int
    """How many of them set its task."""
    asker: int | None = None
    has_tools: bool = True
    context: int | None = None
    sent: int = 0
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Those of its last reply that have no result yet."""

    def rewrite(self, messages: list[Message]) -> None:
        """The only way to change its history. Its next reply then has a new context."""
        if messages != self.messages:
            self.messages, self.context = messages, None


class Module:
    """It is made again for each reply, from its options. What must last goes into `notes`, as JSON."""

    episode: "Episode"
    notes: dict[str, Any]

    def system(self, agent: Agent) -> str:
        """Its part of the system prompt."""
        return ""

    def tools(self, agent: Agent) -> list[Tool]:
        """Those that it adds. They must stay the same within a context."""
        return []

    def manage(self, agent: Agent) -> None:
        """Called when an agent's calls all have results, and before its next reply."""

    def answered(self, agent: Agent, answer: str) -> None:
        """With the answer of the agent that it started by `episode.ask`. `agent` is the one that waited."""


class Interface(Module):
    """How tools are shown and called. A harness has at most one."""

    def declare(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [tool.declared for tool in tools]

    def describe(self, tools: Sequence[Tool]) -> str:
        """For the end of the system prompt."""
        return ""

    def decode(
        self, name: str, arguments: dict[str, Any], tools: Mapping[str, Tool]
    ) -> tuple[str, dict[str, Any]]:
        """From the model's call to a tool's name and arguments. It may raise `ToolError`."""
        return name, arguments

    def encode(self, name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The other way, for a solver."""
        return name, arguments
