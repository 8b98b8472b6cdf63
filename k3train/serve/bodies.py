"""The fields that each endpoint takes. Any other is refused, and so is a value that would have no effect."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from k3train.inference.request import MOST_ALTERNATIVES
from k3train.serve.errors import ApiError

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
Empty = Annotated[list[Any] | dict[str, Any], Field(max_length=0)]
Zero = Annotated[float, Field(ge=0, le=0)]
Count = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


def _listed(value: Any) -> Any:
    return [value] * bool(value) if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Body(pydantic.BaseModel, strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, fields: Any) -> Any:
        """A null is the same as a missing field."""
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        if (name := next((name for name in given if name not in cls.model_fields), None)) is not None:
            raise pydantic_core.PydanticCustomError("unknown", "is not supported", {"name": name[:80]})
        return given


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Sampling(Body):
    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[Name], BeforeValidator(_listed), Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Empty = {}
    top_k: Literal[0, -1] = 0
    min_p: Zero = 0
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    # Labels, which ask nothing of a reply. `k3train fleet` reads the first two.
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None


class Completion(Sampling):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Count | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "high", "low"] = "auto"


class Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @pydantic.model_validator(mode="after")
    def _is_one(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"must have the field {self.type}, and no other beside its type")
        return self


class CalledFunction(Body):
    name: Name
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None


class Call(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None
    function: CalledFunction


_OF_ROLE = {"assistant": {"reasoning_content", "tool_calls"}, "tool": {"tool_call_id", "name"}}


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts)] | None = None
    reasoning_content: str = ""
    tool_calls: Annotated[Items[Call], Field(max_length=128)] = []
    annotations: Empty = []
    refusal: Literal[""] = ""
    tool_call_id: str | None = None
    name: str | None = None

    @pydantic.model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        given = {name for name in self.model_fields_set if getattr(self, name)}
        if others := given - {"role", "content"} - _OF_ROLE.get(self.role, set()):
            raise ValueError(f"K3's chat format has no {min(others)} for the role {self.role}")
        return self


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class ResponseFormat(Body):
    type: Literal["text", "json_object"]


class Chat(Sampling):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Items[Tool] = []
    functions: Empty = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high", "max"] | None = None
    response_format: ResponseFormat | None = None
    modalities: Items[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


class Tokenize(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: Literal[False] = False


class Detokenize(Body):
    model: str | None = None
    tokens: Items[int]


Kind = TypeVar("Kind", bound=Body)


def _listed_in(value: Any, name: str) -> list[Any]:
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, list) else []


def fewest_tokens(given: Any) -> int:
    """For a body that has not been checked: the markup of a message, a call or a tool is at least four."""
    messages = _listed_in(given, "messages")
    calls, parts = (sum(len(_listed_in(x, name)) for x in messages) for name in ("tool_calls", "content"))
    return 4 * (len(messages) + calls + len(_listed_in(given, "tools"))) + parts


def read_json(content: bytes, most_values: int) -> Any:
    if sum(map(content.count, (b",", b"[", b"{"))) > most_values:
        raise ApiError(f"The body has more than {most_values:,} commas and brackets.", status=413)
    try:
        return pydantic_core.from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from None


def checked(kind: type[Kind], given: Any) -> Kind:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
    # The names of a union's members are no part of the path.
    path = [x for x in first["loc"] if "[" not in str(x)] + [first.get("ctx", {}).get("name")] * (
        first["type"] == "unknown"
    )
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in path).removeprefix(".") or None
    problem = first["msg"].removeprefix("Value error, ")
    if first.get("ctx", {}).get("max_length") == 0 or (param or "").endswith(("_penalty", "top_k", "min_p")):
        problem = "is not supported"
    code = "unsupported_parameter" if problem == "is not supported" else "invalid_value"
    raise ApiError(f"{param or 'The body'}: {problem}.", param, code)
