"""The client's rate and memory: python scripts/bench_rephrase.py

`k3train rephrase` sends 32 requests at a time to a loopback server that answers in 100 ms, for 3,000 and for
30,000 documents of 1,000 characters. Every check runs but that of entailment.
"""

import asyncio
import json
import os
import pathlib
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

AT_ONCE, SECONDS = 32, 0.1
WORDS = ("the", "mill", "by", "our", "old", "river", "ground", "wheat", "every", "town")
arrivals: list[float] = []


async def complete(request: Request) -> JSONResponse:
    arrivals.append(time.perf_counter())
    text = (await request.json())["messages"][0]["content"].rpartition("<text>")[2].removesuffix("</text>")
    await asyncio.sleep(SECONDS)
    return JSONResponse({"choices": [{"message": {"content": " ".join(text.split()[::-1])}}]})


def measure(folder: pathlib.Path, port: int, documents: int) -> None:
    rng, path = random.Random(0), folder / f"{documents}.jsonl"
    with path.open("w") as file:
        for _ in range(documents):
            print(json.dumps({"text": " ".join(rng.choices(WORDS, k=210))[:1000]}), file=file)
    words = ["rephrase", path, "--out", path.with_suffix(""), "--skip-checks", "entailment", "--model", "m"]
    words += ["--endpoint", f"http://127.0.0.1:{port}/v1", "--concurrency", AT_ONCE]
    arrivals.clear()
    process = subprocess.Popen([sys.executable, "-m", "k3train", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and len(arrivals) == documents
    rate = documents / (arrivals[-1] - arrivals[0] + SECONDS)
    share, peak = rate * SECONDS / AT_ONCE, usage.ru_maxrss / 1024
    print(f"{documents:,} documents: {rate:.0f} requests a second, {share:.0%} of the most; {peak:.0f} MiB")


if __name__ == "__main__":
    app = Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listening, tempfile.TemporaryDirectory() as scratch:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=server.run, args=([listening],), daemon=True).start()
        for count in (3_000, 30_000):
            measure(pathlib.Path(scratch), listening.getsockname()[1], count)
