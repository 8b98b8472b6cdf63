"""Three ways to keep a history short. Each leaves the task and the last results as they are."""

import json
from collections.abc import Sequence

from k3train.agents.harness.base import Agent, Message, Module
from k3train.agents.tools import text_in

# What an image counts for.
_IMAGE_CHARACTERS = 1000


def transcript(messages: Sequence[Message]) -> str:
    """Without the thinking."""
    lines = []
    for message in messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        lines.append(f"{message['role']}: {text_in(message['content'])}{' '.join(calls)}")
    return "\n".join(lines)


def size(messages: Sequence[Message]) -> int:
    images = sum(
        "image_url" in part for x in messages if isinstance(x["content"], list) for part in x["content"]
    )
    thinking = sum(len(message.get("reasoning_content", "")) for message in messages)
    return len(transcript(messages)) + thinking + _IMAGE_CHARACTERS * images


class _Shortener(Module):
    """It acts once what follows the task has more than `characters`, which need no tokenizer."""

    def __init__(self, characters: int = 8000) -> None:
        if type(characters) is not int or characters < 1:
            raise ValueError("characters must be a positive integer")
        self.characters = characters

    def manage(self, agent: Agent) -> None:
        replies = [at for at, x in enumerate(agent.messages) if at >= agent.task and x["role"] == "assistant"]
        if agent.has_tools and len(replies) > 1 and size(agent.messages[agent.task :]) > self.characters:
            self.shorten(agent, replies)

    def shorten(self, agent: Agent, replies: list[int]) -> None:
        """`replies` are the places of the model's messages."""
        raise NotImplementedError


class Truncate(_Shortener):
    """Leaves out the oldest turns, down to half of the limit."""

    def shorten(self, agent: Agent, replies: list[int]) -> None:
        first = next((at for at in replies if size(agent.messages[at:]) <= self.characters // 2), replies[-1])
        agent.rewrite(agent.messages[: agent.task] + agent.messages[first:])


class DropResults(_Shortener):
    """Keeps every call, and leaves out the results of earlier ones, if that saves a quarter of the limit."""

    def shorten(self, agent: Agent, replies: list[int]) -> None:
        messages = [
            x | {"content": "[left out]"} if x["role"] == "tool" and agent.task <= at < replies[-1] else x
            for at, x in enumerate(agent.messages)
        ]
        if size(agent.messages) - size(messages) > self.characters // 4:
            agent.rewrite(messages)


class Summarise(_Shortener):
    """Has the model itself sum up the earlier turns, in a context of its own."""

    def shorten(self, agent: Agent, replies: list[int]) -> None:
        request = "Sum up this work for someone who will go on with it. Keep each fact that they will need."
        self.episode.ask(self, f"{request}\n\n{transcript(agent.messages[: replies[-1]])}", has_tools=False)

    def answered(self, agent: Agent, answer: str) -> None:
        last = max(at for at, x in enumerate(agent.messages) if x["role"] == "assistant")
        summary = {"role": "user", "content": f"Your summary of the work so far:\n{answer}"}
        agent.rewrite([*agent.messages[: agent.task], summary, *agent.messages[last:]])
