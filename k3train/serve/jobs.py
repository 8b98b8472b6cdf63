"""From a request's body to the prompts and parameters that the engine takes."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from k3train.chat import xtml
from k3train.chat.markup import Malformed, Span, TooLong, marks_of
from k3train.config.vision import VisionConfig
from k3train.data.formats.chat_records import read_conversation
from k3train.data.images.chat import ChatImages
from k3train.inference.request import Image, SamplingParams
from k3train.serve import bodies
from k3train.serve.errors import ApiError
from k3train.tokenizers.base import Tokenizer

MOST_IMAGES = 64
_COMPLETION_TOKENS = 16
# An image of low detail is scaled as for rows of this length.
_LOW_DETAIL = 384
_MOST_ECHOED = 2**20


@dataclasses.dataclass(frozen=True)
class Served:
    """What requests are checked against."""

    names: Sequence[str]
    """The first is the one that is listed."""
    tokenizer: Tokenizer
    context: int
    """Tokens in a prompt and its response."""
    stop_ids: frozenset[int]
    vision: VisionConfig | None = None
    thinking: bool = True
    """For a request with no `reasoning_effort`."""

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """By id. A special token has its name."""
        names = {number: name.encode() for name, number in self.tokenizer.specials.items()}
        return [names.get(number, piece) for number, piece in enumerate(self.tokenizer.pieces())]

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"This server has the model {self.names[0]!r}, and not {name[:80]!r}."
            raise ApiError(message, "model", "model_not_found", 404)

    def too_long(self, param: str, found: str = "has more") -> ApiError:
        message = (
            f"The context is {self.context:,} tokens, for a prompt and its response. This request {found}."
        )
        return ApiError(message, param, "context_length_exceeded")

    def encode(self, text: str) -> list[int]:
        if len(text) > self.context * self.tokenizer.longest_token:
            raise self.too_long("prompt")
        return self.tokenizer.encode(text).tolist()

    def checked_ids(self, ids: list[Any], param: str) -> list[int]:
        if not all(type(x) is int and 0 <= x < self.tokenizer.vocab_size for x in ids):
            raise ApiError(f"{param}: token ids must be from 0 to {self.tokenizer.vocab_size - 1}.", param)
        return ids


class Ask(NamedTuple):
    """The arguments of `Engine.submit`."""

    ids: list[int]
    params: SamplingParams
    images: Sequence[Image] = ()
    recurring: int = 0


def _asks(body: bodies.Sampling, prompts: list[tuple[list[int], int, list[Image]]], **how: Any) -> list[Ask]:
    """`n` for each prompt, given as its ids, `max_tokens` and images. A seed draws as in `generate`."""
    if body.stream_options and not body.stream:
        raise ApiError("stream_options: needs stream to be true.", "stream_options")
    seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
    # With no probability to keep, only the likeliest token is left.
    how |= {"temperature": body.temperature * (body.top_p > 0), "top_p": body.top_p or 1.0, "seed": seed}
    each = (prompt for prompt in prompts for _ in range(body.n))
    return [
        Ask(ids, SamplingParams(most, index=at, **how), images) for at, (ids, most, images) in enumerate(each)
    ]


def _room(served: Served, param: str, ids: list[int], wanted: int | None) -> int:
    """The most tokens to draw, which is at least one."""
    if len(ids) + (1 if wanted is None else wanted) > served.context:
        raise served.too_long(param, f"has {len(ids):,}, and asks for {wanted or 'at least 1'} more")
    return served.context - len(ids) if wanted is None else max(1, wanted)


def completion_asks(served: Served, body: bodies.Completion, most_choices: int) -> list[Ask]:
    is_many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    given, prompts = body.prompt if is_many else [body.prompt], []
    if len(given) * body.n > most_choices:
        raise ApiError(
            f"prompt: with n, it makes more than the {most_choices} choices that may wait.", "prompt"
        )
    for prompt in given:
        if not isinstance(prompt, str | list):
            raise ApiError("prompt: must be a string, a list of token ids, or a list of either.", "prompt")
        ids = served.encode(prompt) if isinstance(prompt, str) else served.checked_ids(prompt, "prompt")
        if not ids:
            raise ApiError("prompt: is empty. The model never learns a document's first token.", "prompt")
        room = _room(served, "prompt", ids, body.max_tokens)
        prompts.append(
            (ids, min(room, _COMPLETION_TOKENS) if body.max_tokens is None else room, list[Image]())
        )
    scoring = {"alternatives": body.logprobs or 0, "scores_prompt": body.echo and body.logprobs is not None}
    echoed = body.n * sum(len(ids) for ids, *_ in prompts) * (1 + scoring["alternatives"])
    if scoring["scores_prompt"] and echoed > _MOST_ECHOED:
        raise ApiError(f"echo: a request may have {_MOST_ECHOED:,} log-probabilities of prompts.", "echo")
    return _asks(body, prompts, stop_ids=served.stop_ids, **scoring)


def _image(served: Served, image: bodies.ImageUrl, param: str) -> Span:
    if not served.vision:
        raise ApiError(f"{param}: this model has no vision tower.", param)
    room = min(served.context, _LOW_DETAIL) if image.detail == "low" else served.context
    try:
        return ChatImages(served.tokenizer, served.vision, room).span(image.url)
    except Malformed as error:
        raise ApiError(f"{param}: {error}.", param, "invalid_image") from None


def _turns(served: Served, messages: list[bodies.Message]) -> list[dict[str, Any]]:
    """As `read_conversation` takes them."""
    turns, sizes = [], list[int]()
    for number, message in enumerate(messages):
        parts: list[Any] = []
        for at, part in enumerate(message.content or ()):
            if not part.image_url:
                parts.append({"type": "text", "text": part.text})
                continue
            param = f"messages[{number}].content[{at}].image_url"
            if message.role not in ("user", "tool") or len(sizes) == MOST_IMAGES:
                raise ApiError(
                    f"{param}: a request may have {MOST_IMAGES} images, from users and tools.", param
                )
            parts.append(span := _image(served, part.image_url, param))
            sizes.append(len(span.ids))
            if sum(sizes) >= served.context:
                raise served.too_long("messages")
        is_missing = message.content is None and not message.reasoning_content
        turns.append(
            message.model_dump(exclude={"content"}) | {"content": None if is_missing else parts or ""}
        )
    return turns


def thinks(served: Served, body: bodies.Chat) -> bool:
    return served.thinking if body.reasoning_effort is None else body.reasoning_effort != "none"


def _conversation(served: Served, body: bodies.Chat, given: dict[str, Any]) -> dict[str, Any]:
    """Tools are declared as they were written, since the order of their keys is part of the prompt."""
    choice, names = body.tool_choice, [tool.function.name for tool in body.tools]
    if (
        choice.function.name not in names
        if isinstance(choice, bodies.Tool)
        else choice == "required" and not names
    ):
        raise ApiError("tool_choice: asks for a tool that is not among tools.", "tool_choice")
    record = {"messages": _turns(served, body.messages), "tools": given.get("tools")}
    record["thinking"] = thinks(served, body)
    record["reasoning_effort"] = body.reasoning_effort if record["thinking"] else None
    record["tool_choice"] = given["tool_choice"] if choice != "auto" and names else None
    if body.response_format and body.response_format.type != "text":
        record["response_format"] = given["response_format"]
    return read_conversation(record)


def chat_asks(served: Served, body: bodies.Chat, given: dict[str, Any]) -> list[Ask]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs: needs logprobs to be true.", "top_logprobs")
    if len(limits := {body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens: differs from max_completion_tokens. Give one.", "max_tokens")
    stop_ids = served.stop_ids | {marks_of(served.tokenizer).end}
    try:
        conversation = _conversation(served, body, given)
        ids = xtml.render(served.tokenizer, **conversation, prefix=True, most=served.context).ids
    except TooLong:
        raise served.too_long("messages") from None
    except Malformed as error:
        raise ApiError(f"messages: {error}.", "messages") from None
    reader = ChatImages(served.tokenizer, served.vision, served.context) if served.vision else None
    images = [Image.of(x) for _, x in reader.located(ids, conversation["messages"])] if reader else []
    room = _room(served, "messages", prompt := ids.tolist(), next(iter(limits), None))
    asks = _asks(body, [(prompt, room, images)], stop_ids=stop_ids, alternatives=body.top_logprobs)
    if not (conversation["tool_choice"] or conversation["response_format"]):
        return asks
    # Those two stand after the history, where the next turn will have this reply.
    conversation |= {"tool_choice": None, "response_format": None}
    history = xtml.render(served.tokenizer, **conversation)
    return [ask._replace(recurring=len(history.ids)) for ask in asks]
