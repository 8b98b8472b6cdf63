"""OpenAI's chat route on loopback, answered by a function."""

import contextlib
import http.server
import json
import re
import threading
import time


def completion(text, ending="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": ending}
    return 200, json.dumps({"choices": [choice], "usage": {"total_tokens": 100}})


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_POST(self):
        content = self.rfile.read(size := int(self.headers["content-length"]))
        if len(content) < size:  # Its sender was killed.
            return
        body = json.loads(content) | {"key": self.headers["authorization"].removeprefix("Bearer ")}
        body["headers"] = str(self.headers)
        body["prompt"] = body["messages"][0]["content"]
        self.server.requests.append(body)
        found = self.server.answer(body)
        status, text = completion(found) if isinstance(found, str) else found
        self.send_response(status)
        for name, value in {"content-type": "application/json", "retry-after": "0"}.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        for _ in range(len(text) - len(text.lstrip("\n"))):  # As a server that keeps its line open.
            self.wfile.write(b"\n")
            time.sleep(0.1)
        self.wfile.write(text.lstrip("\n").encode())


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Clients leave."""


@contextlib.contextmanager
def serving(answer):
    """`answer(body)` gives a reply's text, or a status and a body."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        server.flags = ["--endpoint", server.url, "--model", "m"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def part(body, tag="text"):
    found = re.search(f"<{tag}>\n(.*?)\n</{tag}>", body["prompt"], re.DOTALL)
    return found and found[1]


def backwards(body):
    """It passes every check but that of entailment."""
    return " ".join(part(body).split()[::-1])


def records(folder):
    return [json.loads(x) for path in sorted(folder.glob("*.jsonl")) for x in path.read_bytes().splitlines()]
