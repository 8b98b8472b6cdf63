"""An episode, as a function from a reply to the next turn. Between replies all of it is JSON.

A context is what a model sees at once. It only ever grows: a history that a module rewrites, and each agent
that one starts, is a new context. So every reply can be trained on exactly as it was sampled.
"""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from k3train.agents.harness.base import Agent, Interface, Module
from k3train.agents.harness.interfaces import Functions
from k3train.agents.tools import Content, Tool, ToolError
from k3train.agents.world import World

MOST_CALLS = 16


class Episode:
    def __init__(self, world: World, modules: Sequence[Module], saved: dict[str, Any] | None = None) -> None:
        saved = saved or {"agents": [], "contexts": 0, "notes": [{} for _ in modules]}
        self.world, self._modules, self._contexts = world, modules, saved["contexts"]
        self.interface = next((x for x in modules if isinstance(x, Interface)), Functions())
        self._agents = [Agent(**agent) for agent in saved["agents"]]
        for module, notes in zip(modules, saved["notes"], strict=True):
            module.episode, module.notes = self, notes
        self.results: list[Content] = []
        """Those of this step's calls."""
        self.used: list[str] = []
        """The tools that have worked in this step."""
        self._started = time.monotonic()

    def to_json(self) -> dict[str, Any]:
        agents, notes = list(map(dataclasses.asdict, self._agents)), [x.notes for x in self._modules]
        return {"agents": agents, "contexts": self._contexts, "notes": notes}

    @property
    def agent(self) -> Agent:
        """The one whose turn it is."""
        return self._agents[-1]

    def tools(self) -> list[Tool]:
        if not self.agent.has_tools:
            return []
        found = [*self.world.tools(), *(x for module in self._modules for x in module.tools(self.agent))]
        if len(names := {x.name for x in found}) < len(found):
            raise ValueError(f"two of the tools have one name, among {', '.join(sorted(names))}")
        return found

    def begin(self) -> None:
        messages = self.world.opening()
        self._agents = [Agent(messages, task=len(messages))]

    def ask(self, module: Module, prompt: str, has_tools: bool) -> None:
        """Starts another agent. Its answer goes to `module.answered`, and then the present one goes on."""
        asker = next(at for at, each in enumerate(self._modules) if each is module)
        self._agents.append(Agent([{"role": "user", "content": prompt}], 1, asker, has_tools))

    def turn(self) -> dict[str, Any]:
        """The number of the context that the next reply follows, and what is new in it."""
        agent, turn = self.agent, {"messages": self.agent.messages[self.agent.sent :]}
        if agent.context is None:
            agent.context, self._contexts, tools = self._contexts, self._contexts + 1, self.tools()
            texts = (
                [x.system(agent) for x in self._modules] + [self.interface.describe(tools)]
                if agent.has_tools
                else []
            )
            system = (
                [{"role": "system", "content": text}] if (text := "\n\n".join(filter(None, texts))) else []
            )
            turn = {
                "messages": system + agent.messages,
                "tools": self.interface.declare(tools) if tools else [],
            }
        agent.sent = len(agent.messages)
        return turn | {"context": agent.context}

    def give_result(self, content: Content) -> None:
        """For the first call that has none."""
        self.agent.messages.append(
            {"role": "tool", "name": self.agent.calls.pop(0)["name"], "content": content}
        )
        self.results.append(content)

    def _call(self, function: dict[str, Any]) -> Content:
        tools, name, seconds = {x.name: x for x in self.tools()}, function["name"], self.world.limits.seconds
        try:
            if len(self.results) >= MOST_CALLS:
                raise ToolError(f"a reply may make {MOST_CALLS} calls")
            # Else many slow calls would time the worker out, and a rollout that fails is not punished.
            if self.results and time.monotonic() - self._started > seconds:
                raise ToolError(f"this call was not made, as those before it took over {seconds:g} s")
            name, arguments = self.interface.decode(name, function["arguments"], tools)
            if name not in tools:
                raise ToolError(f"there is no tool {name[:80]}")
            result = tools[name](arguments)
        except ToolError as error:
            return f"Error: {error}."
        except Exception as error:
            error.in_tools = [name]  # type: ignore[attr-defined]
            raise
        self.used.append(name)
        return result

    def _go_on(self) -> None:
        """Until the agent's calls all have results, or another agent must answer first."""
        agent = self.agent
        while agent.calls:
            result = self._call(agent.calls[0])
            if self.agent is not agent:
                return
            self.give_result(result)
        for module in self._modules:
            if self.agent is agent:
                module.manage(agent)

    def advance(self, reply: dict[str, Any]) -> bool:
        """Returns whether the episode goes on."""
        agent = self.agent
        agent.messages.append(reply)
        if agent.has_tools:
            self.world.hear(reply)
        agent.sent, agent.calls = len(agent.messages), [call["function"] for call in reply["tool_calls"]]
        if agent.calls:
            self._go_on()
        elif agent.asker is None:
            return False
        else:
            self._agents.pop()
            was_called = bool(self.agent.calls)
            self._modules[agent.asker].answered(self.agent, reply["content"])
            if was_called:
                self._go_on()
        return True
