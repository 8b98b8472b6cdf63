"""What a part is given: the size to run at, a folder of its own, and a way to run k3train."""

import dataclasses
import json
import pathlib
import subprocess
import sys
import sysconfig
from typing import Any

Figures = dict[str, Any]


class Failed(Exception):
    """Ends a part with a message, and no traceback."""


@dataclasses.dataclass(frozen=True)
class Job:
    folder: str
    """It is empty at first, and deleted afterwards."""
    platform: str
    full: bool
    """Whether to run at the size for an 80 GB accelerator, or at a laptop's."""
    overrides: dict[str, str]
    """The user's config keys."""

    def command(self, name: str, preset: str, keys: dict[str, Any], *flags: str) -> list[str]:
        """A k3train command with data of its own. The user's keys win over `keys`."""
        keys = keys | self.overrides
        if not keys.keys() & {"data.path", "data.sources"}:
            keys = {"data.path": self._documents(), "data.held_out": 0.05} | keys
        settings = (f"--config.{key}={value}" for key, value in keys.items())
        return [sys.executable, "-m", "k3train", name, f"--config={preset}", *settings, *flags]

    def _documents(self) -> str:
        """Some megabytes of text that every machine has: the top of Python's standard library."""
        path, library = pathlib.Path(self.folder, "python.jsonl"), pathlib.Path(sysconfig.get_path("stdlib"))
        if not path.exists():
            texts = (file.read_text("utf-8") for file in sorted(library.glob("[a-z]*.py")))
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(path)


def answer(command: list[str]) -> Figures:
    """What a k3train command prints with `--json`."""
    done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise Failed(f"k3train {command[3]} exited with code {done.returncode}.")
    return json.loads(done.stdout)
