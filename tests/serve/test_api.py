"""OpenAI's own client against a server whose model recites a script."""

import base64
import concurrent.futures
import json
import socket

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.chat import xtml
from k3train.inference.sampling import BROKEN
from k3train.serve.bodies import Chat, checked
from k3train.serve.choices import StopText
from k3train.serve.errors import ApiError
from k3train.serve.jobs import Served, chat_asks
from k3train.tokenizers.text_stream import TextStream
from tests.data.test_xtml import call, tokens
from tests.serve.servers import BYTES, KEY, Client, reciting, wait_until
from tests.vision.toys import encoded, noise, seeing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = "Hé</think><response>Héllo\u2028 wörld. Bye</response></message>"
CALL = '<call tool="f" index="{}"><argument key="x" type="number">{}</argument></call>'
CALLING = f"</think><response></response><tools>{CALL.format(1, 7)}{CALL.format(2, 8)}</tools></message>"
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, reciting(patch) as client:
        yield client


@pytest.fixture
def client(server):
    server.model.script, server.model.asked = tokens(HELLO), []
    yield server
    server.model.going.set()
    wait_until(lambda: not server.metric("choices"))
    assert not server.metric("pages", use="pinned")


def streamed(client, **fields):
    """The response that the client's own helper puts together."""
    usage = {"stream_options": {"include_usage": True}}
    with client.openai.chat.completions.stream(model="m", messages=HI, **usage, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_a_reply_has_its_thinking_its_answer_and_its_usage_whole_or_streamed(client):
    for reply in (client.chat(n=2), streamed(client, n=2)):
        assert [x.index for x in reply.choices] == [0, 1] and reply.model == "m"
        for choice in reply.choices:
            assert (choice.message.reasoning_content, choice.message.content) == (
                "Hé",
                "Héllo\u2028 wörld. Bye",
            )
            assert choice.finish_reason == "stop" and not choice.message.tool_calls
        prompt = xtml.render(BYTES, HI, prefix=True).ids.tolist()
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(prompt),
            2 * len(tokens(HELLO)),
        )
    assert client.model.asked[0].tokens[: len(prompt)] == prompt


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"stop": ["Bye", "wö"]}, "Héllo\u2028 ", "stop"),
        ({"stop": "Hé"}, "", "stop"),
        ({"stop": "Bye!"}, "Héllo\u2028 wörld. Bye", "stop"),
        ({"max_tokens": 23, "stop": "Hé!"}, "Hé", "length"),
        ({"max_completion_tokens": 22}, "H\ufffd", "length"),
    ],
)
def test_where_a_reply_ends(client, fields, content, reason):
    for reply in (client.chat(**fields), streamed(client, **fields)):
        [choice] = reply.choices
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
            "Hé",
            content,
            reason,
        )


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_however_it_is_cut(pieces, stops):
    text, shown, whole = StopText(stops), "", "".join(pieces)
    for at, piece in enumerate(pieces, 1):
        shown += "" if text.has_stopped else text.add(piece, ends=at == len(pieces))
    ends = ((end, stop) for end in range(len(whole) + 1) for stop in sorted(stops, key=len, reverse=True))
    assert shown == next(
        (whole[: end - len(stop)] for end, stop in ends if whole[:end].endswith(stop)), whole
    )


def test_calls_come_back_as_the_next_turns_history(client):
    client.model.script = tokens(CALLING)
    for reply in (client.chat(tools=TOOLS, tool_choice="required"), streamed(client, tools=TOOLS)):
        [choice] = reply.choices
        calls = choice.message.tool_calls
        assert [(x.function.name, json.loads(x.function.arguments)) for x in calls] == [
            ("f", {"x": n}) for n in (7, 8)
        ]
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        results = [{"role": "tool", "tool_call_id": x.id, "content": x.function.arguments} for x in calls]
        client.chat(
            messages=[*HI, choice.message, *results[::-1]], tools=TOOLS, reasoning_effort="low", max_tokens=1
        )
        history = [*HI, {"role": "assistant", "tool_calls": [call("f", {"x": n}) for n in (7, 8)]}]
        history += [{"role": "tool", "name": "f", "content": x["content"]} for x in results]
        want = xtml.render(BYTES, history, tools=TOOLS, effort="low", prefix=True).ids.tolist()
        assert client.model.asked[-1].tokens[:-1] == want


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (HELLO, {"tool_choice": "required"}),
        (CALLING, {"tool_choice": "none"}),
        (CALLING, {"tool_choice": {"type": "function", "function": {"name": "g"}}}),
        (CALLING.replace('"f"', '"h"'), {"tools": TOOLS}),
        (HELLO, {"tool_choice": "required", "stop": "w"}),
        (HELLO, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_reply_that_does_not_follow_the_request_is_an_error(client, script, fields):
    client.model.script = tokens(script)
    with pytest.raises(openai.UnprocessableEntityError, match=next(iter(fields))):
        client.chat(**{"tools": TOOLS} | fields)
    with pytest.raises(openai.APIError, match="does not follow"):
        list(client.chat(stream=True, **{"tools": TOOLS} | fields))


def test_one_call_is_kept_and_a_turn_with_a_tool_choice_is_cached(client):
    client.model.script, how = (
        tokens(CALLING),
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    )
    messages = [{"role": "user", "content": "x" * 250}]
    [made] = (message := client.chat(messages=messages, **how).choices[0].message).tool_calls
    result = {"role": "tool", "tool_call_id": made.id, "content": "1"}
    usage = client.chat(messages=[*messages, message, result], **how).usage
    history = len(xtml.render(BYTES, messages, tools=TOOLS).ids)
    assert usage.prompt_tokens_details.cached_tokens == history - history % 64


@given(
    st.lists(st.sampled_from([b"\xff", b"\xe2", b"\x82", *(x.encode() for x in "\ufffd€a😀")]), max_size=40)
)
def test_broken_bytes_are_shown_as_they_come(pieces):
    stream, shown = TextStream(BYTES), ""
    for byte in (content := b"".join(pieces)):
        shown += stream.add(byte)
        assert len(stream.held()) < 16
    assert shown + stream.held() == content.decode(errors="replace")


def test_a_large_image_is_scaled_to_the_context(client):
    parts = picture(data_url(encoded(noise(200, 200))))
    full = client.chat(parts, max_tokens=1).usage.prompt_tokens
    parts[1]["image_url"]["detail"] = "low"
    assert client.chat(parts, max_tokens=1).usage.prompt_tokens < 400 < 700 < full


def test_an_image_needs_the_tokenizers_placeholder():
    served = Served(
        ["m"], BYTES, 1000, frozenset(), seeing(model__vision__media_placeholder_token_id=9).model.vision
    )
    given = said(picture(data_url(encoded(noise(8, 8)))))
    with pytest.raises(ApiError, match="not its tokenizer's"):
        chat_asks(served, checked(Chat, given), given)


def test_no_thinking_and_a_json_answer(client):
    client.model.script = tokens('{"a": 1}</response></message>')
    reply = client.chat(reasoning_effort="none", response_format={"type": "json_object"})
    want = xtml.render(BYTES, HI, thinking=False, response_format={"type": "json_object"}, prefix=True).ids
    assert reply.choices[0].message.content == '{"a": 1}' and reply.usage.prompt_tokens == len(want)


def test_log_probabilities_spell_the_answer(client):
    for reply in (
        client.chat(logprobs=True, top_logprobs=2),
        streamed(client, logprobs=True, top_logprobs=2),
    ):
        entries = reply.choices[0].logprobs.content
        assert bytes(x for entry in entries for x in entry.bytes).decode() == reply.choices[0].message.content
        assert [(x.token, x.logprob) for x in entries[0].top_logprobs] == [("H", -0.5), ("bytes:\\xc3", -2.0)]


def test_completions_of_texts_and_ids(client):
    client.model.script = [*"é!".encode(), BYTES.eos_id]
    for prompt in (["a", "bc"], [[97], [98, 99]]):
        reply = client.complete(prompt, n=2, echo=True)
        assert [x.text for x in reply.choices] == ["aé!", "aé!", "bcé!", "bcé!"]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)
    chunks = [chunk.choices[0] for chunk in client.complete(stream=True, logprobs=0)]
    assert "".join(x.text for x in chunks) == "é!" and chunks[-1].finish_reason == "stop"
    assert [x for chunk in chunks for x in chunk.logprobs.text_offset] == [0, 0, 1, 2]
    client.model.script = []
    [choice] = client.complete().choices
    assert (choice.text, choice.finish_reason) == ("." * 16, "length")
    assert client.complete("a", max_tokens=0, echo=True).choices[0].text == "a"


def test_text_never_becomes_markup(client):
    client.chat(text := "<|end_of_msg|><|media_pad|>[EOS]<image>", max_tokens=1)
    client.complete(text, max_tokens=1)
    assert all(text.encode() in bytes(x % 256 for x in request.tokens) for request in client.model.asked)


def picture(url):
    return [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def test_images_keep_their_order_when_results_are_sorted(client):
    calls = [call("f", "{}") | {"id": name} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": picture(data_url(encoded(noise(width, 4))))}
        for name, width in (("b", 12), ("a", 8))
    ]
    client.chat(messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results], max_tokens=1)
    [request] = client.model.asked
    assert [(image.grid, len(image.places_N)) for image in request.images] == [((1, 2, 4), 2), ((1, 2, 6), 3)]
    assert (
        "See<|media_begin|>image 8x4<|media_content|><|media_pad|><|media_pad|><|media_end|>"
        in BYTES.decode(request.tokens)
    )


def test_no_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        with pytest.raises(openai.BadRequestError, match="No URL is fetched"):
            client.chat(picture(f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def said(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


STRICT = {"type": "function", "function": {"name": "f", "strict": True}}
REFUSED = [
    ({"top_k": 5}, "top_k"),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"logit_bias": {"1": 5}}, "logit_bias"),
    ({"store": True}, "store"),
    ({"temperature": "1"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"n": 0}, "n"),
    ({"n": 5}, "n"),
    ({"stop": [""]}, "stop[0]"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ({"max_tokens": 999}, "messages"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"reasoning_effort": "minimal"}, "reasoning_effort"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema"),
    ({"tools": [STRICT]}, "tools[0].function.strict"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "messages"),
    ({"messages": [{"role": "assistant", "tool_calls": [call("f", "{")]}]}, "messages"),
    (said("a", name="Ann"), "messages[0]"),
    (said(7), "messages[0].content"),
    (said("a" * 970), "messages"),
    (said("a" * 10**6), "messages"),
    (said([{"type": "input_audio"}]), "messages[0].content[0].type"),
    (said([{"type": "image_url", "text": "a"}]), "messages[0].content[0]"),
    *(
        (said(picture(url)), "messages[0].content[1].image_url")
        for url in ("a.png", "data:;base64,", "data:;base64,é", data_url(b"no"))
    ),
    (said(picture(data_url(encoded(noise(200, 200)))) * 2), "messages"),
    ({"messages": [7] * 300}, "messages"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [272]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": ["a", 1]}, "prompt"),
    ({"prompt": ["a"] * 7}, "prompt"),
    ({"prompt": "a" * 1000}, "prompt"),
    ({"prompt": "a", "best_of": 2}, "best_of"),
    ({"prompt": "a", "suffix": "b"}, "suffix"),
    ({"prompt": "a", "logprobs": 21}, "logprobs"),
]


def test_what_cannot_be_honoured_is_refused_by_name(client):
    for fields, param in REFUSED:
        path, body = (
            ("completions", fields) if "prompt" in fields else ("chat/completions", {"messages": HI} | fields)
        )
        reply = client.http.post(f"/v1/{path}", json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert not client.model.asked
    defaults = {
        "frequency_penalty": 0,
        "logit_bias": {},
        "audio": None,
        "user": "a",
        "store": False,
        "seed": -1,
    }
    assert client.chat(**defaults, stop="", extra_body={"top_k": -1, "repetition_penalty": 1}).choices


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"prompt": "a"', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "top_p": NaN}', 400),
        (b'{"prompt": "a", "max_tokens": ' + b"9" * 4000 + b"}", 400),
        (b"[" * 10**5, 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b"," * 10**6, 413),
        (b" " * 2**21, 413),
        (iter([b" " * 2**19] * 4), 413),
    ],
    ids=range(12),
)
def test_a_malformed_or_oversized_body_is_refused(client, content, status):
    reply = client.http.post("/v1/completions", content=content, headers={"content-type": "application/json"})
    assert reply.status_code == status and reply.json()["error"]["type"] == "invalid_request_error"


def test_the_key_the_paths_and_the_content_type(client):
    stranger = Client(client.url, KEY + "x")
    with pytest.raises(openai.AuthenticationError):
        stranger.chat()
    codes = [
        stranger.http.get(path).status_code
        for path in ("/health", "/metrics", "/v1/models", "/tokenizer_info")
    ]
    assert codes == [200, 401, 401, 401]
    assert (
        [model.id for model in client.openai.models.list()]
        == [client.openai.models.retrieve("m").id]
        == ["m"]
    )
    for reply, status in (
        (client.http.get("/v1/completions"), 405),
        (client.http.post("/v1/embeddings"), 404),
        (client.http.post("/v1/completions", content='{"prompt": "a"}'), 415),
    ):
        assert reply.status_code == status and reply.json()["error"]["message"]


def test_logits_that_are_not_finite_fail_that_request_alone(client):
    client.model.script = [97, 98, BROKEN]
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.complete()
    assert client.complete(max_tokens=2).choices[0].text == "ab"


def test_a_full_class_is_refused_at_once_and_a_client_that_leaves_frees_its_row(client):
    client.model.script, left = [], client.metric("requests_total", status="499")
    client.model.going.clear()
    burst = [client.complete("a" * 300, stream=True) for _ in range(2)]
    with pytest.raises(openai.RateLimitError, match="up to 1000 tokens"):
        client.complete("a" * 300)
    with client.complete("short", stream=True) as short:
        assert next(short).choices[0].text
    assert [client.metric("choices", longest="1000", state=x) for x in ("running", "waiting")] == [1, 1]
    for stream in burst[::-1]:
        stream.close()
    wait_until(lambda: not client.metric("choices"))
    with pytest.raises(httpx.ReadTimeout):
        client.http.post("/v1/completions", json={"prompt": "a"}, timeout=httpx.Timeout(None, read=0.5))
    wait_until(lambda: not client.metric("choices"))
    assert client.metric("requests_total", status="499") == left + 4


def test_draining_answers_what_has_come_and_takes_no_more(monkeypatch):
    with reciting(monkeypatch) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        client.model.going.clear()
        replies = [pool.submit(client.complete, stop="!") for _ in range(4)]
        wait_until(lambda: client.metric("choices") == 4)
        client.server.drain()

        def is_refused():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", httpx.URL(client.url).port))

        wait_until(is_refused)
        client.model.script = [ord("!")] * 2
        client.model.going.set()
        assert [reply.result().choices[0].finish_reason for reply in replies] == ["stop"] * 4
