"""One chat completion, through OpenAI's SDK, tried again while its endpoint fails."""

import contextlib
import json
import os
import random
import threading
import time
from typing import Any

from etils import epy

from k3train.errors import InputError
from k3train.synthesis.journal import Reply

with epy.lazy_imports():
    import openai

BYTES_A_TOKEN = 4
"""For estimates."""
_NO_KEY, _LONGEST_WAIT = "none", 60.0
# Servers have their own words. With `abort` and `error`, the server gave up.
_ENDINGS = {"length": "length", "model_length": "length", "max_tokens": "length"}
_ENDINGS |= {"content_filter": "content_filter", "abort": "", "error": ""}


class NoReply(Exception):
    """Its item is left for a later run."""


def _without_thinking(text: str, prompt: str) -> str:
    """A template may have opened the tag itself."""
    if "think>" in prompt and not text.lstrip().startswith("<think>"):
        return text
    _, is_closed, rest = text.partition("</think>")
    return rest if is_closed or text.lstrip().startswith("<think>") else text


def _reply(content: bytes, prompt: str) -> Reply | None:
    """None if it is not a whole chat completion."""
    try:
        answer = json.loads(content)
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        text = (choice["message"].get("content") or "").encode(errors="replace").decode()
        ending = "content_filter" if choice["message"].get("refusal") else choice.get("finish_reason")
        ending = _ENDINGS.get(ending, "stop")
        tokens = int(usage.get("total_tokens") or len((prompt + text).encode()) // BYTES_A_TOKEN)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        return None
    return (
        Reply(_without_thinking(text, prompt).strip(), ending, min(max(tokens, 1), 2**40)) if ending else None
    )


class Sender:
    """It backs off by itself, as the SDK's own retries could not be called off by `stop`."""

    def __init__(
        self, url: str, key_variable: str, timeout: float, retries: int, stop: threading.Event
    ) -> None:
        self._timeout, self._retries, self._stop = timeout, retries, stop
        key = os.environ.get(key_variable, "").strip() or _NO_KEY
        # The SDK takes further headers from these, which are not for another endpoint.
        names = [x for x in os.environ if x.startswith("OPENAI_") and not key_variable.startswith("OPENAI_")]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            self._sdk = openai.OpenAI(base_url=url, api_key=key, timeout=timeout, max_retries=0)
        finally:
            os.environ.update(hidden)

    def _said(self, model: str, cause: object) -> str:
        text, key = f"{model}: {cause}", self._sdk.api_key  # A server may quote the key.
        return " ".join((text if key == _NO_KEY else text.replace(key, "[key]"))[:400].split())

    def _answer(self, body: dict[str, Any]) -> bytes:
        """The SDK's timeout is for each read, and some servers send white space while they wait."""
        deadline, content = time.monotonic() + self._timeout, bytearray()
        # As `extra_body`, which the SDK does not spend time converting.
        asked = self._sdk.chat.completions.with_streaming_response.create
        with asked(model=body["model"], messages=[], extra_body=body) as answer:
            for part in answer.iter_bytes():
                content += part
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no whole answer in {self._timeout:g} s")
        return bytes(content)

    def __call__(self, body: dict[str, Any]) -> Reply:
        cause, wait = "", 0.0
        for attempt in range(1 + self._retries):
            if self._stop.wait(wait):
                break
            wait = min(2.0**attempt, _LONGEST_WAIT) * random.uniform(0.25, 0.75)
            try:
                if found := _reply(self._answer(body), body["messages"][0]["content"]):
                    return found
                cause = self._said(body["model"], "the answer is not a chat completion")
            except openai.APIStatusError as error:
                cause = self._said(body["model"], f"{error.status_code} {error.response.text}")
                if error.status_code in (400, 413, 422):
                    return Reply(cause, "error")
                if error.status_code not in (408, 409, 429) and error.status_code < 500:
                    raise InputError(f"The endpoint refuses the request for {cause}") from None
                with contextlib.suppress(ValueError):
                    wait = min(_LONGEST_WAIT, max(0.0, float(error.response.headers.get("retry-after", ""))))
            except Exception as error:  # While a body is read, the errors are those of the SDK's transport.
                cause = self._said(body["model"], str(error) or type(error).__name__)
        raise NoReply(cause)
