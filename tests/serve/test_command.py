"""`k3train serve` in a process of its own, against `generate` and the full pass."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import k3train
from k3train.chat import xtml
from k3train.chat.reply_stream import ReplyStream
from k3train.cli.main import main
from k3train.core.params import fill
from k3train.data.images.prompts import with_images
from tests.evaluation.test_harness import QUESTIONS, write_task
from tests.serve.servers import BYTES, KEY, client_of, command
from tests.serve.test_api import data_url
from tests.toys import config, random_weights
from tests.vision.toys import encoded, noise, seeing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

SHAPE = {"model__num_hidden_layers": 2, "model__full_attn_layers": [2], "model__first_k_dense_replace": 1}
SMALL = ["--name", "m", "--port", 0, "--context", 512, "--chunks", 32, "--hash-block", 16]
CLASSES = ["--class", "longest=100,rows=3,queue=64", "--class", "rows=1,queue=64,prefill=32"]
TEXT = "The quick brown fox jumps over the lazy dog. " * 8


def saved(folder, cfg):
    model = k3train.build(cfg)
    k3train.save(model := fill(model, random_weights(model)), folder / "model")
    return k3train.load(folder / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def model(folder):
    return saved(folder, config(**SHAPE))


@pytest.fixture(scope="module")
def client(folder, model):
    with command(folder / "log", "serve", folder / "model", *SMALL, *CLASSES) as process:
        yield client_of(process)


def alone(model, ids, count, stop_ids=(), **how):
    """Two compiled sizes serve all."""
    stops = {"stop_ids": [BYTES.eos_id, *stop_ids], "vocab_size": BYTES.vocab_size}
    return k3train.generate(
        model, [ids], max_tokens=(128 if len(ids) < 65 else 512) - len(ids), **stops, **how
    )[0][:count]


def said(ids):
    list((reply := ReplyStream(BYTES, True)).read(ids))
    return reply.message()[0]["reasoning_content"]


def check_mixed_requests(client, model):
    def ask(n):
        text, how = TEXT[: (9, 290)[n % 4 == 3] + n // 2], {"temperature": 0, "max_tokens": 5 + n}
        if n % 2:
            ids = BYTES.encode(text.rjust(40)).tolist()
            found = "".join(
                x.choices[0].text for x in client.complete(ids, stream=True, logprobs=n % 3, **how)
            )
            return ids, found, lambda ids: BYTES.decode(ids)
        messages = [{"role": "user", "content": TEXT[: 230 + n]}]
        ids = xtml.render(BYTES, messages, prefix=True).ids.tolist()
        return (
            ids,
            getattr(client.chat(messages=messages, **how).choices[0].message, "reasoning_content", ""),
            said,
        )

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        for n, (ids, found, spell) in enumerate(list(pool.map(ask, range(32)))):
            assert found == spell(alone(model, ids, 5 + n, [xtml.marks_of(BYTES).end] * (n % 2 == 0))), n
    assert client.metric("cached_tokens_total") > 3000 and not client.metric("pages", use="pinned")


def test_32_mixed_requests_at_once_each_get_what_generate_gives_alone(client, model):
    check_mixed_requests(client, model)


def test_a_seed_draws_as_in_generate_and_no_seed_differs(client, model):
    ids, how = BYTES.encode(TEXT[:40]).tolist(), {"temperature": 1.5, "top_p": 0.9}
    first, second = (x.text for x in client.complete(ids, n=2, seed=7, **how).choices)
    assert first == BYTES.decode(alone(model, ids, 16, seed=7, **how)) != second
    assert len({client.complete(ids, **how).choices[0].text for _ in range(4)}) > 1


def test_an_echo_has_the_full_passs_log_probabilities(client, model):
    ids = BYTES.encode(TEXT[:70]).tolist()
    want = special.log_softmax(np.asarray(model(np.int32([ids])))[0], -1)
    for count in (0, 1):
        found = (
            client.complete(ids, echo=True, logprobs=1, max_tokens=count, temperature=0).choices[0].logprobs
        )
        assert found.tokens[:70] == list(TEXT[:70]) and len(found.tokens) == 70 + count
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        np.testing.assert_allclose(found.token_logprobs[1:70], want[np.arange(69), ids[1:]], atol=1e-4)
        best = [max(x.values()) for x in found.top_logprobs[1:]]
        np.testing.assert_allclose(best, want[: 69 + count, : BYTES.vocab_size].max(1), atol=1e-4)


def test_a_second_turn_comes_from_the_cache(client):
    messages = [{"role": "user", "content": TEXT[::-1][:330]}]
    first = client.chat(messages=messages, max_tokens=3)
    messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
    second = client.chat(messages=messages, max_tokens=1).usage
    assert not first.usage.prompt_tokens_details.cached_tokens
    assert second.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


def test_bad_flags_and_a_port_in_use_are_refused(folder, model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (["--port", str(taken.getsockname()[1])], "cannot listen"),
            (["--class", "longest=5,rows=1"], "one must have none"),
            (["--draft", "2"], "no MTP layer"),
            (["--api-key", ""], "visible ASCII"),
        ):
            assert main(["serve", str(folder / "model"), *flags]) == 2
            assert message in capsys.readouterr().err


@pytest.mark.long
def test_lm_eval_scores_and_generates_as_it_does_in_process(client, folder, tmp_path, capsys):
    write_task(
        tmp_path,
        "choose",
        QUESTIONS,
        "multiple_choice",
        "acc",
        doc_to_choice="choices",
        doc_to_target="label",
    )
    how = {"until": ["e"], "max_gen_toks": 9}
    write_task(tmp_path, "say", QUESTIONS, "generate_until", "exact_match", generation_kwargs=how)
    write_task(tmp_path, "read", QUESTIONS, "loglikelihood_rolling", "bits_per_byte", doc_to_text="")
    script = f"""
import json, sys, lm_eval, lm_eval.tasks, k3train
from k3train.evaluation.harness import HarnessModel
from k3train.tokenizers.base import ByteTokenizer
tasks = lm_eval.tasks.TaskManager(include_path={str(tmp_path)!r}, include_defaults=False)
remote = "model=m,base_url={client.url}/completions,auth_token={KEY},max_length=512,num_concurrent=2"
local = HarnessModel(k3train.load({str(folder / "model")!r}), ByteTokenizer(), seq_len=512)
found = [
    lm_eval.simple_evaluate(model, remote, ["choose", "say", "read"], batch_size=3, task_manager=tasks)
    for model in ("local-completions", local)
]
answers = [{{k: [x["filtered_resps"] for x in own] for k, own in x["samples"].items()}} for x in found]
json.dump(answers, open("found.json", "w"))
"""
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "OPENAI_API_KEY": KEY,
        "no_proxy": "127.0.0.1",
    }
    subprocess.run([sys.executable, "-c", script], env=os.environ | offline, cwd=tmp_path, check=True)
    remote, local = json.loads((tmp_path / "found.json").read_text())
    assert remote["say"] == local["say"] and any(text for [text] in local["say"])
    for task in ("choose", "read"):
        np.testing.assert_allclose(remote[task], local[task], atol=1e-3)


@pytest.mark.long
def test_images_and_the_draft_with_nothing_left_to_compile(tmp_path, monkeypatch):
    cfg = seeing(**SHAPE, model__mtp_layers=1)
    model = saved(tmp_path, cfg)
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    with command(tmp_path / "log", "serve", tmp_path / "model", *SMALL, *CLASSES, "--draft", 2) as process:
        client, cached = client_of(process), []
        for seed, width in ((0, 40), (1, 40), (0, 40), (2, 9)):
            file = encoded(noise(width, 24, seed))
            parts = [
                {"type": "image_url", "image_url": {"url": data_url(file)}},
                {"type": "text", "text": TEXT[:40]},
            ]
            reply = client.chat(parts, temperature=0, max_tokens=20, logprobs=True, top_logprobs=2)
            [own], images = with_images([TEXT[:40]], {"images": [file]}, BYTES, cfg.model.vision)
            around = xtml.render(BYTES, [{"role": "user", "content": "\0"}], prefix=True).ids.tolist()
            ids = around[: around.index(0)] + own + around[around.index(0) + 1 :]
            want = alone(model, ids, 20, [xtml.marks_of(BYTES).end], **images)
            assert getattr(reply.choices[0].message, "reasoning_content", "") == said(want)
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        client.complete("a", top_p=0.5, n=4, echo=True, logprobs=3)
        assert cached[1] < 48 < 128 < cached[2] and client.metric("drafted_tokens_total")
    assert "Compiling jit" in (log := process.log.read_text()).partition("Serving the")[0]
    assert "Compiling" not in log.partition("Serving the")[2] and process.returncode == 0


@pytest.mark.long
def test_two_processes_on_a_mesh_and_a_signal_to_the_second_drains(folder, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [
            "--coordinator",
            f"127.0.0.1:{free.getsockname()[1]}",
            "--num-processes",
            2,
            "--cpu-devices",
            2,
        ]
    flags += [*SMALL, *CLASSES, "--mesh", "expert=2", "--cache-gib", "0.0001", "--host-cache-gib", "0.1"]
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(
                command(tmp_path / f"{n}", "serve", folder / "model", *flags, "--process-id", n)
            )
            for n in (0, 1)
        ]
        check_mixed_requests(client := client_of(both[0]), model)
        assert client.metric("pages", use="on_host")
        ids = BYTES.encode(TEXT[:40]).tolist()
        first = next(stream := iter(client.complete(ids, stream=True, temperature=0, max_tokens=88)))
        both[1].send_signal(signal.SIGTERM)
        assert "".join(x.choices[0].text for x in itertools.chain([first], stream)) == BYTES.decode(
            alone(model, ids, 88)
        )
        assert [process.wait(300) for process in both] == [0, 0]
