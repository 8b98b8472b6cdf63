"""Servers on loopback: the command in a process, and one in this process whose model recites a script."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import types

import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from k3train.inference.request import Scored
from k3train.inference.sizes import Budget, EngineConfig, lay_out
from k3train.model.sublayer import Cache
from k3train.serve.app import Api
from k3train.serve.jobs import Served
from k3train.serve.listening import listen
from k3train.serve.server import Http, serve
from k3train.tokenizers.base import ByteTokenizer
from tests.vision.toys import seeing

BYTES, KEY, PATIENCE = ByteTokenizer(), "secret", 600


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Client:
    def __init__(self, url, key=KEY):
        self.url, headers = url, {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(
            base_url=url.removesuffix("/v1"), headers=headers, timeout=PATIENCE, trust_env=False
        )
        own = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=own)

    def chat(self, content="Hi", **fields):
        messages = [{"role": "user", "content": content}]
        return self.openai.chat.completions.create(**{"model": "m", "messages": messages} | fields)

    def complete(self, prompt="Hi", **fields):
        return self.openai.completions.create(model="m", prompt=prompt, **fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == f"k3train_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


class Reciter:
    """In place of a `Runner`. Every response is `script`, and then dots. Unless `going`, each stalls."""

    def __init__(self, cfg):
        self.layout, self.script, self.asked = lay_out(cfg, [Cache(entries=np.zeros(1, "i4"))], 1), [], []
        (going := threading.Event()).set()
        self.going = going

    def copy(self, copies):
        pass

    def wait(self):
        self.going.wait(0.01)

    def rehearsals(self, table):
        return []

    def decode(self, requests, table):
        def drawn(request):
            token = [*self.script, ord(".")][min(len(request.ids), len(self.script))]
            if request.ids and not self.going.is_set():
                request.computed -= 1
                return list
            return lambda: [Scored(token, -0.5, [(token, -0.5), (0xC3, -2.0)][: request.params.alternatives])]

        self.asked += [request for request in requests if not request.ids]
        return {request: drawn(request) for request in requests}

    def prefill(self, chunks, table):
        return self.decode([x for x, chunk in chunks.items() if chunk.stop == len(x.tokens)], table)


@contextlib.contextmanager
def reciting(patch):
    """A client, with the `model` and the `server`."""
    cfg = EngineConfig([Budget(2, 200), Budget(1)], 1000, [1000], cache_blocks=9)
    model, vision = Reciter(cfg), seeing().model.vision
    patch.setattr("k3train.inference.engine.Runner", lambda *_: model)
    weights = types.SimpleNamespace(mesh=None, cfg=types.SimpleNamespace(vocab_size=BYTES.vocab_size))
    http = Http(Api(KEY, 2**20), listen("127.0.0.1", 0), PATIENCE)
    client = Client(http.url)
    assert client.http.get("/health").status_code == 503
    served = Served(["m"], BYTES, 1000, frozenset({BYTES.eos_id}), vision)
    (
        thread := threading.Thread(
            target=serve, args=(http, served, cfg, [2, 1], lambda: weights), daemon=True
        )
    ).start()
    wait_until(lambda: client.http.get("/health").status_code == 200)
    client.model, client.server = model, http
    yield client
    http.drain()
    thread.join()


@contextlib.contextmanager
def command(log, *words):
    """Its process, once started. At the end it is killed if it still runs."""
    environment = os.environ | {"K3TRAIN_API_KEY": KEY, "JAX_PLATFORMS": "cpu"}
    with open(log, "w") as file:
        words = [sys.executable, "-m", "k3train", *map(str, words)]
        process = subprocess.Popen(words, stderr=file, env=environment)
    process.log = log
    try:
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
            process.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


def client_of(process):
    """When it is ready."""
    wait_until(lambda: process.poll() is not None or re.search(r" at (http\S+)\n", process.log.read_text()))
    assert process.poll() is None, process.log.read_text()
    return Client(re.search(r" at (http\S+)\n", process.log.read_text())[1])
