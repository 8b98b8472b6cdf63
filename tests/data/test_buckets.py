"""Stores and inputs on object storage, against servers on loopback.

Cloud clients look for metadata servers on their own, so each case runs in a process whose network has
nothing but loopback: this file, as a script, under `unshare`.
"""

import faulthandler
import importlib.util
import json
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.offline import PORT, S3_SERVER, run_python

# The scheme, the modules needed, and the server's command.
SERVERS = {
    "moto": ("s3", S3_SERVER, f"python -m moto.server -H 127.0.0.1 -p {PORT}"),
    "seaweedfs": ("s3", ["s3fs"], f"weed server -dir=. -ip=127.0.0.1 -s3 -s3.port={PORT} -volume.max=100"),
    "gcs": ("gs", ["gcsfs", "gcp_storage_emulator"], "python THIS serve-gcs"),
}


@pytest.mark.long
@pytest.mark.parametrize("server", SERVERS)
def test_prepare_and_read_in_a_bucket(server, tmp_path):
    _, modules, command = SERVERS[server]
    if command.startswith("weed") and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    run_python(tmp_path, __file__, server, needs=modules)


def exercise(bucket):
    import fsspec

    from k3train import storage
    from k3train.config.data import DataConfig
    from k3train.data.formats import documents
    from k3train.data.loader.corpus import Corpus
    from k3train.data.prepare import shard
    from k3train.data.prepare.curation_plan import Curation
    from k3train.data.prepare.job import Job, prepare
    from k3train.data.sources import store
    from k3train.errors import InputError

    fsspec.filesystem(bucket[:2]).mkdir("corpus")
    with pytest.raises(InputError, match="absent"):
        storage.as_path(f"{bucket[:2]}://absent/store")
    documents.BATCH_CHARACTERS, shard.COMMIT_TOKENS, store._READ_WHOLE = 1000, 4000, 0
    for i in range(3):
        lines = "".join(json.dumps({"text": f"File {i}, document {d % 400}."}) + "\n" for d in range(500))
        for folder in ("raw", f"{bucket}/raw"):
            storage.write_atomically(storage.as_path(folder) / f"part é {i}.jsonl", lines)
    job = {"inputs": [f"{bucket}/raw/*.jsonl"], "out": f"{bucket}/store", "shards": 2}
    assert [prepare(Job(**job, shard=i))["complete"] for i in (1, 1, 0, 0)] == [False, False, True, True]

    def batch(path, tokenizer="bytes"):
        corpus = Corpus(DataConfig(path=path, tokenizer=tokenizer), 272)
        return tuple(corpus.stream(batch_size=4, seq_len=128, seed=0).batch(7))

    np.testing.assert_equal(batch(f"{bucket}/store", f"{bucket}/store"), batch("raw"))
    np.testing.assert_equal(batch(f"{bucket}/raw"), batch("raw"))
    with pytest.raises(InputError, match="not a token store"):
        prepare(Job(["raw"], f"{bucket}/raw"))
    with pytest.raises(InputError, match="does not exist"):
        batch(f"{bucket}/nothing")
    if importlib.util.find_spec("datatrove"):
        curated = Job([f"{bucket}/raw"], f"{bucket}/curated", curation=Curation(("exact",)))
        assert prepare(curated)["documents"] == 1200


def serve_gcs():
    """The emulator, with the one header that it lacks and TensorStore needs."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import objects

    download = objects.download

    def download_with_generation(request, response, storage):
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    objects.download = download_with_generation
    server.create_server("127.0.0.1", PORT, in_memory=True).start()
    time.sleep(600)


def main(name):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through pytest"
    # The clients retry for a very long time. The server ends with this process, which leads its namespace.
    faulthandler.dump_traceback_later(60, exit=True)
    scheme, _, command = SERVERS[name]
    words = [{"python": sys.executable, "THIS": __file__}.get(word, word) for word in command.split()]
    with open("server.log", "w") as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                        break
                time.sleep(0.1)
            exercise(f"{scheme}://corpus")
        finally:
            server.kill()


if __name__ == "__main__":
    serve_gcs() if sys.argv[1] == "serve-gcs" else main(sys.argv[1])
