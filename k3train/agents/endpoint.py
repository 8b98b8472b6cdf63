"""A model behind OpenAI's API, as an episode's policy."""

import itertools
import json
import os
from typing import Any

from k3train.agents.playing import Context, NoReply, Reply
from k3train.agents.tools import Tool, declaration, text_in
from k3train.errors import InputError, K3Error

try:
    import openai
except ImportError as error:
    raise InputError("--endpoint needs the agents extra: pip install 'k3train[agents]'") from error


def _messages(context: Context) -> list[dict[str, Any]]:
    """Calls get ids. Only a user may show an image, so those of results follow in a message of their own."""
    found, numbers, waiting, shown = [], itertools.count(), list[str](), list[Any]()
    for message in context.messages:
        own = {"role": message["role"], "content": message["content"]}
        if message.get("reasoning_content"):
            own["reasoning_content"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            waiting.append(f"call{next(numbers):05}")
            function = call["function"] | {
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)
            }
            own.setdefault("tool_calls", []).append(
                {"id": waiting[-1], "type": "function", "function": function}
            )
        if message["role"] == "tool":
            shown += (
                [x for x in message["content"] if "image_url" in x]
                if isinstance(message["content"], list)
                else []
            )
            own |= {"content": text_in(message["content"]), "tool_call_id": waiting.pop(0)}
        found.append(own)
        if shown and not waiting:
            found, shown = [*found, {"role": "user", "content": shown}], []
    return found


def _call(call: Any) -> dict[str, Any]:
    try:
        arguments = json.loads(call.function.arguments or "{}")
        json.dumps([call.function.name, arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, AttributeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or not call.function.name:
        raise NoReply("malformed", "A call has no name, or arguments that are not a JSON object.")
    return {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}


class Endpoint:
    """Any key is OPENAI_API_KEY. `options` are further fields of each request."""

    def __init__(self, url: str, model: str, **options: Any) -> None:
        self._client = openai.OpenAI(
            base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=4
        )
        self._has_answered = False
        """From then on, a request that fails costs only its episode."""
        self._options = {"model": model} | {name: x for name, x in options.items() if x is not None}

    def _create(self, context: Context, seed: int) -> Any:
        tools = [
            declaration(x.name, x.description, x.parameters) for x in (Tool(x, str) for x in context.tools)
        ]
        try:
            given: Any = (
                self._options
                | {"messages": _messages(context), "seed": seed}
                | ({"tools": tools} if tools else {})
            )
            found = self._client.chat.completions.create(**given)
            self._has_answered = True
            return found
        except openai.APIConnectionError as error:
            if self._has_answered:
                raise NoReply("failed", f"The endpoint does not answer: {error}") from None
            raise K3Error(f"--endpoint does not answer: {error}") from error
        except openai.APIStatusError as error:
            said = f"{error.status_code}: {str(error.body)[:300]}"
            if error.status_code == 400 and "context" in said:
                has_replied = any(x["role"] == "assistant" for x in context.messages)
                raise NoReply("unfinished" if has_replied else "failed", said) from None
            if error.status_code == 422 and error.code == "not_followed":
                raise NoReply("malformed", said) from None
            if error.status_code == 429 or error.status_code >= 500 or self._has_answered:
                raise NoReply("failed", said) from None
            raise InputError(f"--endpoint refuses the request with {said}") from error
        except json.JSONDecodeError:
            raise NoReply("failed", "The endpoint's answer is not JSON.") from None

    def __call__(self, context: Context, seed: int) -> Reply:
        found = self._create(context, seed)
        if not getattr(found, "choices", None) or not (message := found.choices[0].message):
            raise NoReply("failed", "The endpoint's answer has no message.")
        tokens = getattr(found.usage, "completion_tokens", None) or 0
        thinking = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        thinking, content = (
            text_in(x).encode(errors="replace").decode() for x in (thinking, message.content)
        )
        if found.choices[0].finish_reason in ("length", "content_filter"):
            raise NoReply("unfinished", f"The reply was cut off: {thinking[-500:]} {content[-500:]}", tokens)
        calls = list(map(_call, message.tool_calls or ()))
        return Reply(
            {"role": "assistant", "reasoning_content": thinking, "content": content, "tool_calls": calls},
            tokens,
        )
