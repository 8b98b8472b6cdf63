"""Stand-ins for the trainer and for each cluster's client, which record what they are given.

Launchers look into the workdir after a crash, so no test that starts a trainer may name a bucket.
"""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
import yaml

LAUNCH = pathlib.Path(__file__).parents[2] / "launch"

# `python -m k3train` looks in the current folder first. It runs the Python in $CHECK or $TRAIN.
TRAINER = """
import json, os, pathlib, signal, sys, time
words = sys.argv[1:]
kind = "check" if "--check" in words else "train"
rank = int(words[words.index("--process-id") + 1]) if "--process-id" in words else 0
with open(kind + ".jsonl", "a") as file:
    file.write(json.dumps(words) + "\\n")
attempt = len(open(kind + ".jsonl").readlines())
exec(os.environ.get(kind.upper(), ""))
"""
CLIENTS = {
    "sbatch": "SLURM_JOB_ID=7 exec sh",
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
    "scontrol": "",
    "gcloud": 'for last; do :; done; exec sh -c "${last#--command=}"',
    "kubectl": "cat >manifest.yaml",
}


class Site:
    """A folder to launch from."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "k3train").mkdir()
        (folder / "k3train" / "__init__.py").touch()
        (folder / "k3train" / "__main__.py").write_text(TRAINER)
        (folder / "bin").mkdir()
        for name, body in CLIENTS.items():
            (folder / "bin" / name).write_text(f'#!/bin/sh\nprintf "%s\\0" "$@" >{name}.args\n{body}\n')
            (folder / "bin" / name).chmod(0o755)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        self.env |= {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }

    def command(self, launcher, *words):
        return [sys.executable, str(LAUNCH / f"{launcher}.py"), *words]

    def run(self, command, **env):
        return subprocess.run(
            command, cwd=self.folder, env=self.env | env, capture_output=True, text=True, timeout=120
        )

    def launch(self, launcher, *words, **env):
        return self.run(self.command(launcher, *words), **env)

    def calls(self, kind):
        path = self.folder / f"{kind}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def given(self, client):
        path = self.folder / f"{client}.args"
        return path.read_text().split("\0")[:-1] if path.exists() else None

    def manifest(self):
        """The JobSet, its Job's spec and its pod's."""
        manifest = yaml.safe_load((self.folder / "manifest.yaml").read_text())
        job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
        return manifest, job, job["template"]["spec"]

    def pod(self):
        """The command and the variables of pod 0, expanded as Kubernetes does."""
        (container,), values = self.manifest()[2]["containers"], {}

        def expand(text):
            return re.sub(r"\$\$|\$\((\w+)\)", lambda m: values.get(m[1], m[0]) if m[1] else "$", text)

        for entry in container["env"]:
            values[entry["name"]] = expand(entry.get("value", "0"))
        return [expand(word) for word in container["command"]], values


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def awkward(tmp_path):
    """Arguments of `k3train train` that a shell, YAML or Kubernetes would like to change."""
    return [
        "--config",
        'my "config".py:it\'s $HOME `id` $(PROCESS_ID) $$ {x} %j * \\ é',
        f"--workdir={tmp_path}/two  spaces; it's $(PROCESS_ID) `id` & #",
        "--config.data.path=one\nEOF\n#SBATCH --time=1\n\ttwo\\\n",
        "--init-from",
        "",
    ]
