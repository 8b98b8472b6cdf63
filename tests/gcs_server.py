"""gcp-storage-emulator on loopback, with what it lacks: generations, access to one prefix, and faults.

`python -m tests.gcs_server FOLDER` serves the bucket `runs`, in which only `team/` may be used. It lists each
request in `FOLDER/requests`, as `LIST team/run/`, and fails those that match the pattern in `FOLDER/failing`.
"""

import http
import pathlib
import re
import socket
import socketserver
import sys

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

PORT, BUCKET, PREFIX = 9001, "runs", "team/"
VERBS = {objects.ls: "LIST", objects.copy: "COPY", objects.rewrite: "COPY"}


def refusal(request, line, generation, folder):
    status, failing = http.HTTPStatus, folder / "failing"
    if request.params.get("bucket_name", BUCKET) != BUCKET:
        return status.NOT_FOUND
    if not line.partition(" ")[2].startswith(PREFIX):
        return status.FORBIDDEN
    if failing.exists() and re.fullmatch(failing.read_text(), line):
        return status.INSUFFICIENT_STORAGE  # The clients would retry a 503 for minutes before k3train saw it.
    if request.method == "GET" and generation == "0":
        return None
    if request.query.get("ifGenerationMatch", [generation]) != [generation]:
        return status.PRECONDITION_FAILED
    return status.NOT_MODIFIED if request.query.get("ifGenerationNotMatch") == [generation] else None


def guarded(handler, folder):
    def handle(request, response, storage):
        request.data  # noqa: B018 A body that is left unread resets the connection.
        if "upload_id" in request.query:  # Its start was checked.
            return objects.upload_partial(request, response, storage)
        name = (
            request.params.get("object_id") or request.query.get("name", request.query.get("prefix", [""]))[0]
        )
        if request.query.get("uploadType") == ["multipart"]:
            name = request.data["meta"]["name"]
        elif request.query.get("uploadType") == ["media"] and request.data is None:
            request._data = b""
        elif handler is objects.batch:
            name = request.data[0]["object_id"]
        line = f"{'DELETE' if handler is objects.batch else VERBS.get(handler, request.method)} {name}"
        with open(folder / "requests", "a") as file:
            print(line, file=file)
        try:
            generation = storage.get_file_obj(BUCKET, name)["generation"]
        except NotFound:
            generation = "0"
        response["x-goog-generation"] = generation
        if status := refusal(request, line, generation, folder):
            response.status = status
            if status >= 400:
                response.json({"error": {"code": status.value, "message": status.phrase}})
        else:
            handler(request, response, storage)

    return handle


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through pytest"
    for _, handlers in server.HANDLERS:
        handlers.update({method: guarded(x, pathlib.Path(sys.argv[1])) for method, x in handlers.items()})
    socketserver.TCPServer.request_queue_size = 512
    server.create_server("127.0.0.1", PORT, in_memory=True, default_bucket=BUCKET).run()
