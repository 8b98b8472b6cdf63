"""Modules that give the model more to work with: instructions, skills, memories and subagents."""

from collections.abc import Mapping

from k3train.agents.harness.base import Agent, Module
from k3train.agents.tools import Tool, ToolError


class System(Module):
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ValueError("text must be a string")
        self._text = text

    def system(self, agent: Agent) -> str:
        return self._text


class Skills(Module):
    """The world's skills and any of its own. The model sees their first lines, and may read the rest."""

    def __init__(self, skills: Mapping[str, str] | None = None) -> None:
        self._own = {str(name): str(text) for name, text in (skills or {}).items()}

    @property
    def _skills(self) -> dict[str, str]:
        return {**self.episode.world.skills, **self._own}

    def system(self, agent: Agent) -> str:
        lines = (f"- {name}: " + text.strip().partition("\n")[0] for name, text in self._skills.items())
        return "\n".join(["Skills that you can read:", *lines]) * bool(self._skills)

    def tools(self, agent: Agent) -> list[Tool]:
        return [Tool.of(self.read_skill)] * bool(self._skills)

    def read_skill(self, name: str) -> str:
        """Gives a skill's instructions."""
        if name not in self._skills:
            raise ToolError(f"the skills are {', '.join(self._skills)}")
        return self._skills[name]


class Memory(Module):
    """Notes that every new context of the episode starts with. None passes to another episode."""

    def __init__(self, known: Mapping[str, str] | None = None, characters: int = 2000) -> None:
        self._known, self._characters = dict(known or {}), int(characters)

    def system(self, agent: Agent) -> str:
        lines = [f"- {key}: {text}" for key, text in (self._known | self.notes).items() if text]
        return "\n".join(["Your memories:", *lines]) * bool(lines)

    def tools(self, agent: Agent) -> list[Tool]:
        return [Tool.of(self.remember)]

    def remember(self, key: str, text: str) -> str:
        """Keeps a note, even if the history is shortened. An empty text forgets it."""
        if sum(map(len, (x for pair in (self.notes | {key: text}).items() for x in pair))) > self._characters:
            raise ToolError(f"memories may have {self._characters} characters in all")
        self.notes[key] = text
        return "Noted."


class Subagents(Module):
    """A subagent shares the world and the memories, and sees only the task that it is given."""

    def tools(self, agent: Agent) -> list[Tool]:
        return [Tool.of(self.delegate)] * (agent.asker is None)

    def delegate(self, task: str) -> None:
        """Gives a task to a helper with your tools, who sees nothing else. The result is its report."""
        self.episode.ask(self, task or "No task was given.", has_tools=True)

    def answered(self, agent: Agent, answer: str) -> None:
        self.episode.give_result(answer)
