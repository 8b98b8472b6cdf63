"""Reads and checks an environment: a Python file of problems, tools and a verifier or a judge."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from k3train.config import code
from k3train.config.files import presets_folder
from k3train.console import log
from k3train.errors import InputError
from k3train.objectives.rl import questions

Problem = dict[str, Any]
SPLITS = ("train", "test")

_neighbours: dict[pathlib.Path, dict[str, types.ModuleType]] = {}


def find(name: str) -> pathlib.Path:
    shipped = {path.stem: path for path in sorted((presets_folder() / "environments").glob("*.py"))}
    path = shipped.get(name, pathlib.Path(name))
    if path.suffix != ".py" or not path.is_file():
        kinds = "a Python file nor a folder of `synthesize`, nor"
        raise InputError(f"The environment {name} is neither {kinds} one of {', '.join(shipped)}.")
    return path.absolute()


@contextlib.contextmanager
def among_neighbours(path: pathlib.Path) -> Iterator[None]:
    """Lets it import the files beside it, and not the ones of the same names beside another environment."""
    folder, before = path.parent, set(sys.modules)
    sys.modules.update(own := _neighbours.setdefault(folder, {}))
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            top = name.partition(".")[0]
            if top not in before and ((folder / top).is_dir() or (folder / f"{top}.py").is_file()):
                own[name] = sys.modules.pop(name)


@dataclasses.dataclass(frozen=True)
class Environment:
    """What the trainer's own process knows. The file's other functions run only in workers."""

    path: pathlib.Path
    problems: dict[str, list[Problem]]
    """By split."""
    tools: list[dict[str, Any]]
    verifies: bool
    judges: bool
    agentic: bool
    """Its budget counts all sampled tokens, and not only the thinking."""
    has_world: bool = False
    """Its tools and its score are those of a `k3train.agents.World`."""
    max_turns: int | None = None
    sandbox_seconds: float = 0.0
    """Added to a call's time, so that a command meets the sandbox's limit, which is punished, first."""

    @functools.cached_property
    def held_out(self) -> list[Problem]:
        """The test problems that are not trained on too. All of them, if the file gives no others."""
        trained = {json.dumps(problem, sort_keys=True) for problem in self.problems["train"]}
        test = self.problems["test"]
        unseen = [problem for problem in test if json.dumps(problem, sort_keys=True) not in trained]
        if len(unseen) < len(test):
            fate = "They are not scored" if unseen else "So its test scores say nothing of new problems"
            log.warning(
                f"{self.path}: {len(test) - len(unseen)} of {len(test)} test problems are in train. {fate}."
            )
        return unseen or test

    @functools.cached_property
    def fingerprint(self) -> str:
        content = json.dumps([self.problems, self.tools], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def spread(size: int, limit: int | None) -> list[int]:
    """At most `limit` places, evenly over `size` problems."""
    count = min(size, limit or size)
    return [index * size // count for index in range(count)]


def defines_world(module: types.ModuleType) -> bool:
    """A plain environment may have some other WORLD."""
    return hasattr(getattr(module, "WORLD", None), "fresh_sandbox")


def _read(path: pathlib.Path, *argument: str) -> Environment:
    module = code.import_file(str(path))
    has_world = defines_world(module)
    has = {
        name: callable(getattr(module, name, None)) for name in ("problems", "verify", "judge", "run_tool")
    }
    tools = list(getattr(module, "TOOLS", ()))
    for good, problem in (
        (has["problems"], "it defines no problems(split)"),
        (
            has["verify"] or has["judge"] or has_world,
            "it defines neither verify(problem, replies) nor judge(problem, a, b), nor a WORLD that is a "
            "k3train.agents.World",
        ),
        (not (has_world and (has["verify"] or tools)), "a WORLD has its own tools and score"),
        (all(isinstance(tool, dict) for tool in tools), "TOOLS must be a list of dicts"),
        (has["run_tool"] == bool(tools), "it must define both TOOLS and run_tool, or neither"),
    ):
        if not good:
            raise InputError(f"{path}: {problem}.")
    # Through JSON, as they will travel to the workers.
    problems, tools = json.loads(
        json.dumps([{split: list(module.problems(split, *argument)) for split in SPLITS}, tools])
    )
    if not problems["train"]:
        raise InputError(f"{path}: problems('train') gives none.")
    agentic = bool(getattr(module, "AGENTIC", tools or has_world))
    turns = getattr(module, "MAX_TURNS", None) if has_world else None
    if turns is not None and (type(turns) is not int or turns < 1):
        raise InputError(f"{path}: MAX_TURNS must be a positive integer.")
    # A reply's last command may start just before its time is up.
    seconds = 2.0 * module.WORLD.limits.seconds if has_world else 0.0
    return Environment(
        path, problems, tools, has["verify"] or has_world, has["judge"], agentic, has_world, turns, seconds
    )


def open_environment(name: str) -> Environment:
    """`NAME:TEXT` passes that text to `problems`, after the split. A folder is one of `synthesize`."""
    found = re.fullmatch(r"(.+\.py|\w+):(.+)", name) if not os.path.isfile(name) else None
    if os.path.isfile(os.path.join(name, questions.MANIFEST)):
        path, argument = pathlib.Path(questions.__file__), [name]
    else:
        path, argument = (find(found[1]), [found[2]]) if found else (find(name), [])
    try:
        with among_neighbours(path), contextlib.redirect_stdout(sys.stderr):
            return _read(path, *argument)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise code.failure(str(path), error) from error
