"""`k3train fleet`, with HAProxy itself in front of real replicas."""

import collections
import concurrent.futures
import contextlib
import functools
import http.server
import json
import re
import shutil
import signal
import threading

import pytest

from k3train.cli.main import main
from tests.serve.servers import client_of, command
from tests.serve.test_command import SHAPE, SMALL, saved
from tests.toys import config


def printed(capsys, *urls):
    assert main(["fleet", *urls, "--print"]) == 0
    return capsys.readouterr().out


def test_a_replicas_place_on_the_ring_depends_on_its_address_alone(capsys):
    urls = ["http://b:1/v1", "http://[::1]:2", "https://a.example/v1/"]
    few, all = (set(re.findall(r"^ +server .*", printed(capsys, *x), re.M)) for x in (urls[:2], urls[::-1]))
    assert few < all and len(all) == 3 and "verify required" in str(all - few)
    assert "bind 127.0.0.1:8080\n" in printed(capsys, *urls)


@pytest.mark.parametrize(
    "words",
    [
        ["a:8000"],
        ["http://a:99999"],
        ["http://a:1/other"],
        ["http://a:1\n    server evil b:2"],
        ["http://$HOME:1"],
        ["http://a:1", "http://A:1/v1"],
        ["http://a:1", "--host", "a b"],
    ],
)
def test_what_is_not_a_replica_is_refused(words, capsys):
    assert main(["fleet", *words, "--print"]) == 2
    assert not capsys.readouterr().out


class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs HAProxy")
def test_a_conversation_keeps_to_one_replica_however_it_is_written(tmp_path):
    replicas = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Healthy) for _ in range(4)]
    for replica in replicas:
        threading.Thread(target=replica.serve_forever, args=(0.01,), daemon=True).start()
    image, system = {"type": "image_url", "image_url": {"url": "data:"}}, [{"role": "system", "content": "a"}]
    ways = [
        lambda text: {"messages": [{"role": "user", "content": [image, {"type": "text", "text": text}]}]},
        lambda text: {"messages": [{"role": "user", "content": f"It\u2019s C:\\users\\{text}"}], "user": ""},
        lambda text: {"messages": [*system, *system, {"role": "user", "content": text}]},
    ]
    urls = (f"http://127.0.0.1:{replica.server_port}" for replica in replicas)
    with command(tmp_path / "log", "fleet", *urls, "--port", 0) as fleet:
        post = functools.partial(client_of(fleet).http.post, "/v1/chat/completions")
        for way in ways:
            seen = [
                {post(content=json.dumps(way(f"{n}"))).headers["x-replica"] for _ in range(3)}
                for n in range(24)
            ]
            assert set(map(len, seen)) == {1} and len(set().union(*seen)) > 1
        for replica in replicas:
            replica.shutdown()
            replica.server_close()
        assert post(content="{}").json()["error"]["type"] == "server_error"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs HAProxy")
def test_a_dead_replicas_sessions_alone_move_and_spread_over_the_rest(tmp_path):
    saved(tmp_path, config(**SHAPE))
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(8) as pool:
        flags, replicas = [*SMALL, "--class", "rows=1,queue=8", "--cache-gib", "0.01"], {}
        for n in range(4):
            process = stack.enter_context(command(tmp_path / f"{n}", "serve", tmp_path / "model", *flags))
            replicas[client_of(process).url.split("/")[2]] = process
        urls = (f"http://{name}/v1" for name in replicas)
        client = client_of(
            fleet := stack.enter_context(command(tmp_path / "fleet", "fleet", *urls, "--port", 0))
        )

        def replica(n, turns=1):
            """A session is named in one of five ways."""
            messages = [{"role": "system", "content": "Be brief"}] * (n % 5 == 4)
            messages += [{"role": "user", "content": f"{n * (n % 5 > 2) + turns * (n % 5 < 3)}"}]
            body = {
                "messages": messages + [{"role": "assistant", "content": "a"}] * (turns - 1),
                "max_tokens": 1,
            }
            body |= {name: str(n) for at, name in enumerate(("prompt_cache_key", "user")) if n % 5 == at}
            headers = {"x-session-id": str(n)} if n % 5 == 2 else {}
            reply = client.http.post("/v1/chat/completions", json=body, headers=headers)
            assert reply.status_code == 200, reply.text
            return reply.headers["x-replica"]

        before, (dead, draining, *_) = list(pool.map(replica, range(400))), replicas
        assert list(pool.map(replica, range(400), [2] * 400)) == before
        replicas[dead].kill()
        at_once = list(pool.map(replica, range(400)))
        after = list(pool.map(replica, range(400)))
        moved = collections.Counter(new for old, new in zip(before, after, strict=True) if old != new)
        print(f"Sessions before: {collections.Counter(before)}. Moved: {moved}")
        assert all(old in (new, dead) for old, new in zip(before, at_once, strict=True))
        # Those that are sent again before it is marked as down may go to a third replica, once.
        assert sum(x != y for x, y in zip(at_once, after, strict=True)) <= 8
        assert moved.total() == before.count(dead) > 50 and dead not in after
        assert len(moved) == 3 and min(moved.values()) > moved.total() / 8

        replicas[draining].send_signal(signal.SIGTERM)
        assert all(
            new == old or old == draining
            for old, new in zip(after, pool.map(replica, range(400)), strict=True)
        )
        assert replicas[draining].wait(300) == 0
        fleet.send_signal(signal.SIGTERM)
        assert fleet.wait(300) == 0
