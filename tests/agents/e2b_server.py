"""A stand-in for the routes of AgentENV that the SDK calls, on loopback. Its machines are bubblewrap's."""

import base64
import contextlib
import email
import http.server
import itertools
import json
import shlex
import struct
import threading
import urllib.parse

from k3train.agents.sandbox.base import Limits
from k3train.agents.sandbox.bubblewrap import Bubblewrap

MACHINES = Bubblewrap(Limits(seconds=120, memory=2**30, processes=128, output=2**24))


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, content=b"", kind="application/json"):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def body(self):
        if "content-length" in self.headers or "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        content = b""
        while part := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            content += part
        return content

    def described(self, machine, name=None):
        self.server.running[name := name or f"m{next(self.server.numbers)}"] = machine
        return {"templateID": "t", "sandboxID": name, "clientID": "c", "envdVersion": "0.5.0"}

    def control(self, method, parts, given):
        server = self.server
        if (method, parts) == ("POST", ["sandboxes"]):
            assert given["allow_internet_access"] is False and given["autoPause"] is False
            name = given["templateID"]
            machine = MACHINES.start() if name == "template" else MACHINES.resume(server.snapshots[name])
            return 201, self.described(machine)
        match method, parts:
            case "DELETE", ["sandboxes", name]:
                del server.running[name]
                return 204, b""
            case "POST", ["sandboxes", name, "pause"]:
                server.paused[name] = server.running.pop(name)
                return 204, b""
            case "POST", ["sandboxes", name, "connect"]:
                return 201, self.described(server.paused.pop(name), name)
            case "POST", ["sandboxes", name, "fork"]:
                return 201, [{"sandbox": self.described(server.running[name].fork())}]
            case "POST", ["sandboxes", name, "snapshots"]:
                server.snapshots[snapshot := f"s{next(server.numbers)}"] = server.running[name].checkpoint()
                return 201, {"snapshotID": snapshot, "names": []}
        raise KeyError(parts)

    def inside(self, machine, url, content):
        if url.path == "/process.Process/Start":
            process = json.loads(content[5:])["process"]
            code, output = machine.run(shlex.join([process["cmd"], *process["args"]]))
            events = [{"start": {"pid": 9}}, {"data": {"stdout": base64.b64encode(output.encode()).decode()}}]
            frames = [(0, {"event": x}) for x in (*events, {"end": {"exitCode": code, "exited": True}})]
            frames = [(flag, json.dumps(x).encode()) for flag, x in (*frames, (2, {}))]
            return (
                200,
                b"".join(struct.pack(">BI", x, len(y)) + y for x, y in frames),
                "application/connect+json",
            )
        [path] = urllib.parse.parse_qs(url.query)["path"]
        if self.command == "GET":
            return 200, machine.read(path), "application/octet-stream"
        form = email.message_from_bytes(
            f"content-type: {self.headers['content-type']}\r\n\r\n".encode() + content
        )
        machine.write(path, form.get_payload(0).get_payload(decode=True))
        return 200, [{"name": path, "path": path, "type": "file"}]

    def do_POST(self):
        url, content = urllib.parse.urlsplit(self.path), self.body()
        try:
            if name := self.headers.get("e2b-sandbox-id"):
                return self.answer(*self.inside(self.server.running[name], url, content))
            self.answer(*self.control(self.command, url.path.split("/")[1:], json.loads(content or "{}")))
        except (KeyError, FileNotFoundError):
            self.answer(404, {"code": 404, "message": "not found"})

    do_GET = do_DELETE = do_POST


@contextlib.contextmanager
def standing_in(patch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.running, server.paused, server.snapshots, server.numbers = {}, {}, {}, itertools.count()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
            patch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name, value in {"E2B_API_KEY": "e2b_" + "0" * 40, "K3TRAIN_E2B_TEMPLATE": "template"}.items():
            patch.setenv(name, value)
        patch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()
