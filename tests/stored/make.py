"""Has a release write one of each thing that users store, and record what it makes of them.

    git archive REVISION | tar -x -C FOLDER
    python tests/stored/make.py FOLDER tests/stored/REVISION.tar.gz

An archive is made once, when its revision is released, and is never made again.
"""

import json
import os
import pathlib
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile

import numpy as np
from PIL import Image

TOY = """
import k3train

def get_config():
    config = k3train.get_config("smoke")
    config.model.update(num_hidden_layers=2, attn_res_block_size=1, hidden_size=16, num_experts=4)
    config.train.update(steps=12, batch_size=4, seq_len=32)
    config.compute.remat = "none"
    config.data.held_out = 0.15
    config.eval.every, config.checkpoint.every, config.checkpoint.keep = 4, 4, 1
    return config
"""
LOGITS = """
import sys, numpy, k3train
numpy.save("logits.npy", k3train.load("export")(numpy.arange(40, 56)[None]))
"""
SKIPS = """
import types, pathlib
from k3train.trainer import recovery, resume
resume.write_detours(types.SimpleNamespace(path=pathlib.Path("on-store")), recovery.Detours([5, 6]), 4)
"""


def write_inputs():
    pick, noise = random.Random(0), np.random.default_rng(0)
    words = ["the", "café", "dog", "sat", "ran", "on", "under", "a", "mat", "東京", "and", "then"]
    pathlib.Path("files").mkdir()
    # This release trained on every file of a folder, whatever its name.
    for name in ("train", "test"):
        texts = (" ".join(pick.choices(words, k=pick.randint(3, 25))) for _ in range(14))
        pathlib.Path(f"files/{name}.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    pathlib.Path("files/README.md").write_text("# Words\n\nTwelve words, at random.\n")
    pathlib.Path("photos").mkdir()
    with open("photos/all.jsonl", "w") as records:
        for index in range(12):
            Image.fromarray(noise.integers(0, 256, (8, 8, 3), np.uint8)).save(f"photos/{index}.png")
            print(json.dumps({"text": f"<image> is number {index}", "image": f"{index}.png"}), file=records)
    pathlib.Path("toy.py").write_text(TOY)


def make(checkout):
    def python(*words):
        env = os.environ | {"PYTHONPATH": checkout, "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, *words], env=env, check=True, stdout=subprocess.PIPE).stdout

    def command(line):
        return json.loads(python("-m", "k3train", *line.split(), "--json"))

    write_inputs()
    command("prepare files --out store")
    command("prepare photos/all.jsonl --out image-store")
    expected = {}
    for run, data in (("on-files", "files"), ("on-store", "store")):
        flags = f"--config toy.py --config.data.path={data}"
        command(f"train {flags} --workdir {run} --cpu-devices 1 --config.train.stop_step=4")
        if data == "store":
            python("-c", SKIPS)
        shutil.copytree(run, "rest")
        command(f"train {flags} --workdir rest --cpu-devices 1")
        rows = [json.loads(line) for line in pathlib.Path("rest/metrics.jsonl").read_text().splitlines()]
        expected[run] = {
            "loss": [row["loss"] for row in rows],
            "eval_loss": rows[-1]["eval_loss"],
            "batch": command(f"batch {flags} --workdir rest --step 12"),
        }
        shutil.rmtree("rest")
        shutil.rmtree(f"{run}/tensorboard", ignore_errors=True)
    command("export on-files --out export --format f32 --no-parity")
    python("-c", LOGITS)
    flags = "--config vision --config.data.path=image-store --config.data.held_out=0"
    expected["image-store"] = command(f"batch {flags} --step 1 --rows 0:2")
    pathlib.Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    checkout, out = map(os.path.abspath, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, tarfile.open(out, "w:gz") as archive:
        os.chdir(folder)
        make(checkout)
        for name in sorted(os.listdir()):
            archive.add(name)
