"""The server's figures, on fresh `bench` weights in float32: python scripts/bench_serve.py PART...

turns    the first token of a long conversation's second turn, against its first
burst    short requests' first tokens, alone and in a burst of long ones
speed    tokens a second at 1 and 16 clients; with --llama, in turns with llama-server
endure   bad requests, and memory over 10,000 requests of which a tenth are abandoned
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import io
import itertools
import json
import pathlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

import k3train
from k3train.checkpoint.export.write import export
from k3train.config.files import load_config
from k3train.tokenizers.base import CHAT_TOKENS

CONFIG, ROUNDS = load_config("bench"), 3
TEXT = "".join(pathlib.Path(x.__file__).read_text() for x in (argparse, collections, dataclasses, subprocess))
# llama.cpp's converter knows tokenizers by a hash, and this one splits text as GPT-2's does.
CONVERT = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""
rng = random.Random(0)


class Reply(NamedTuple):
    status: int
    first_token: float
    """Seconds until that, or until a refusal."""
    usage: dict[str, Any]
    text: str


def make_model(folder: pathlib.Path) -> tokenizers.Tokenizer:
    tokenizer, specials = tokenizers.ByteLevelBPETokenizer(), ["<|endoftext|>", *CHAT_TOKENS]
    tokenizer.train_from_iterator([TEXT], CONFIG.model.vocab_size, 1, False, specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    k3train.save(
        k3train.build(load_config("bench", {"data.tokenizer": str(folder / "tokenizer.json")})),
        folder / "saved",
    )
    export(folder / "saved", folder / "model", "f32")
    return tokenizer


@contextlib.contextmanager
def started(folder: pathlib.Path, *words: Any) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with open(folder / f"{port}.log", "w") as log:
        process = subprocess.Popen([*map(str, words), "--port", str(port)], stdout=log, stderr=log)
    try:
        start = time.perf_counter()
        while not asyncio.run(is_ready(url := f"http://127.0.0.1:{port}")):
            assert process.poll() is None, (folder / f"{port}.log").read_text()
            time.sleep(0.5)
        print(f"{pathlib.Path(words[0]).name} is ready after {time.perf_counter() - start:.0f} s.")
        yield url
    finally:
        process.terminate()
        process.wait()


async def is_ready(url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as reply:
            return reply.status == 200
    return False


def session_of(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


async def ask(session: aiohttp.ClientSession, body: dict[str, Any], leaves: bool = False) -> Reply:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    start, first, usage, text = time.perf_counter(), 0.0, {}, ""
    async with session.post(
        path, json=body | {"stream": True, "stream_options": {"include_usage": True}}
    ) as reply:
        if reply.status != 200:
            return Reply(reply.status, time.perf_counter() - start, {}, await reply.text())
        if leaves and len(body["prompt"]) > 16:  # While it waits, or its prompt is read.
            reply.close()
            return Reply(200, 0, {}, "")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                first, chunk = first or time.perf_counter() - start, json.loads(line[6:])
                usage = chunk.get("usage") or usage
                text += "".join(x.get("delta", {}).get("content") or "" for x in chunk["choices"])
                if leaves:
                    reply.close()
                    break
    return Reply(200, first, usage, text)


def completion(length: int, new: int) -> dict[str, Any]:
    """Of a prompt that no cache has seen."""
    return {"prompt": rng.choices(range(8, CONFIG.model.vocab_size), k=length), "max_tokens": new}


async def turns(url: str, tokenizer: tokenizers.Tokenizer) -> None:
    ids, how = tokenizer.encode(TEXT).ids, {"max_tokens": 64, "reasoning_effort": "none"}
    async with session_of(url) as session:
        for start in range(0, 5 * 4000, 4000):
            messages = [{"role": "user", "content": tokenizer.decode(ids[start : start + 3970])}]
            first = await ask(session, {"messages": messages} | how)
            messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Go on."}]
            second = await ask(session, {"messages": messages} | how)
            cached, prompt = (
                second.usage["prompt_tokens_details"]["cached_tokens"],
                second.usage["prompt_tokens"],
            )
            print(
                f"Turn 1: {first.usage['prompt_tokens']} tokens, {first.first_token:.3f} s. "
                f"Turn 2: {cached / prompt:.1%} of {prompt} cached, {second.first_token:.3f} s, "
                f"{first.first_token / second.first_token:.1f} times sooner."
            )


async def burst(url: str) -> None:
    """Short requests come at random, two a second, with the same lengths and gaps both times."""

    async def short_ones(plan: list[tuple[float, int]]) -> list[float]:
        tasks = []
        for gap, length in plan:
            await asyncio.sleep(gap)
            tasks.append(asyncio.create_task(ask(session, completion(length, 16))))
        replies = await asyncio.gather(*tasks)
        assert all(reply.status == 200 for reply in replies)
        return [reply.first_token for reply in replies]

    async def long_ones() -> None:
        while True:
            long.append(reply := await ask(session, completion(4000, 16)))
            await asyncio.sleep(reply.status != 200)

    quiet, busy, long = list[float](), list[float](), list[Reply]()
    async with session_of(url) as session:
        for _ in range(ROUNDS):
            plan = [(rng.expovariate(2), rng.randint(16, 256)) for _ in range(50)]
            quiet += await short_ones(plan)
            flood = [asyncio.create_task(long_ones()) for _ in range(48)]
            busy += await short_ones(plan)
            for task in flood:
                task.cancel()
            await asyncio.sleep(1)
    for share in (50, 95):
        alone, beside = (1e3 * np.percentile(x, share) for x in (quiet, busy))
        print(f"p{share}: {alone:.0f} ms alone, {beside:.0f} ms in the burst, {beside / alone:.2f} times.")
    refused = [reply.first_token for reply in long if reply.status == 429]
    print(f"Of {len(long)} long ones, {len(refused)} got 429, in a median {1e3 * np.median(refused):.0f} ms.")


async def tokens_a_second(url: str, clients: int) -> float:
    async def client() -> int:
        replies = [
            await ask(session, completion(32, 128) | {"temperature": 1}) for _ in range(max(2, 6 // clients))
        ]
        return sum(reply.usage["completion_tokens"] for reply in replies)

    async with session_of(url) as session:
        start = time.perf_counter()
        return sum(await asyncio.gather(*(client() for _ in range(clients)))) / (time.perf_counter() - start)


def speed(urls: dict[str, str]) -> None:
    for clients in (1, 16):
        rates = [[asyncio.run(tokens_a_second(url, clients)) for url in urls.values()] for _ in range(ROUNDS)]
        for name, own in zip(urls, np.transpose(rates), strict=True):
            print(f"{clients} clients, {name}: {np.median(own):.0f} tokens a second, of {own.round()}.")


async def endure(url: str) -> None:
    numbers, statuses = itertools.count(), collections.Counter[int]()

    async def metric(name: str, **labels: str) -> float:
        async with session.get("/metrics") as reply:
            samples = (
                x for family in text_string_to_metric_families(await reply.text()) for x in family.samples
            )
            return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())

    async def client() -> None:
        while (number := next(numbers)) < 10_000:
            leaves = number % 10 == 0
            statuses[
                (
                    await ask(
                        session,
                        completion(rng.randint(2, 32 if leaves else 16), 500 if leaves else 2),
                        leaves,
                    )
                ).status
            ] += 1
            if number % 1000 == 999:
                print(
                    f"After {number + 1:,}: {await metric('process_resident_memory_bytes') / 2**20:.0f} MiB."
                )

    async with session_of(url) as session:
        for name, content in {
            "Malformed": b'{"prompt": ',
            "Oversized": b" " * 2**25,
            "Over-long, 9,000 ids": json.dumps(completion(9000, 1)).encode(),
            "Over-long, 100 kB": json.dumps({"prompt": TEXT[: 10**5]}).encode(),
            "Over-long, 15 MB": json.dumps(
                {"messages": [{"role": "user", "content": "a b" * 5 * 10**6}]}
            ).encode(),
        }.items():
            path, start = f"/v1/{'chat/' * (b'messages' in content[:20])}completions", time.perf_counter()
            async with session.post(
                path, data=io.BytesIO(content), headers={"content-type": "application/json"}
            ) as reply:
                print(f"{name}: {reply.status} in {1e3 * (time.perf_counter() - start):.0f} ms.")
        await asyncio.gather(*(client() for _ in range(16)))
        await asyncio.sleep(1)
        left, pinned = (
            await metric("k3train_requests_total", status="499"),
            await metric("k3train_pages", use="pinned"),
        )
    print(f"Statuses: {dict(statuses)}. The server saw {left:.0f} leave, and has {pinned:.0f} pages pinned.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=("turns", "burst", "speed", "endure"), metavar="PART")
    parser.add_argument(
        "--llama", nargs=2, metavar=("SOURCE", "SERVER"), help="llama.cpp's folder, and llama-server"
    )
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        tokenizer = make_model(folder := pathlib.Path(name))
        url = stack.enter_context(
            started(folder, sys.executable, "-m", "k3train", "serve", folder / "model", *flags)
        )
        urls = {"k3train": url}
        if args.llama:
            words = [args.llama[0], folder / "model", "--outfile", folder / "f32.gguf", "--outtype", "f32"]
            subprocess.run([sys.executable, "-c", CONVERT, *words], check=True, capture_output=True)
            words = [
                args.llama[1],
                "-m",
                folder / "f32.gguf",
                *["--offline", "--parallel", "16", "-c", "16384"],
            ]
            urls["llama-server"] = stack.enter_context(started(folder, *words))
        for part in args.parts:
            if part == "speed":
                speed(urls)
            else:
                asyncio.run(
                    turns(url, tokenizer)
                    if part == "turns"
                    else {"burst": burst, "endure": endure}[part](url)
                )


if __name__ == "__main__":
    main()
