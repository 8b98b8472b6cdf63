"""Finds lm-eval's tasks by name, and runs them."""

import contextlib
import dataclasses
import difflib
import pathlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from k3train.errors import InputError
from k3train.evaluation.extra import require_lm_eval

# The harness's default of 100,000 takes minutes in one process, for a figure that needs two digits.
_BOOTSTRAP_DRAWS = 1000


@dataclasses.dataclass(frozen=True)
class Tasks:
    """Tasks and groups, with their documents loaded."""

    chosen: list[Any]
    manager: Any
    shots: int | None


def _index(names: Sequence[str], folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    if folder is not None and not pathlib.Path(folder).is_dir():
        raise InputError(f"--task-dir: {folder} is not a folder.")
    # Reading the harness's own thousands of files takes seconds.
    local = TaskManager(include_path=folder, include_defaults=False)
    if set(names) <= {*local.all_subtasks, *local.all_tags}:
        return local
    for file in sorted(pathlib.Path(folder).rglob("*.yaml")) if folder else ():
        try:
            yaml.compose(file.read_bytes())
        except yaml.YAMLError as error:  # The harness passes over such a file in silence.
            raise InputError(f"--task-dir: {file} is not valid YAML: {error}") from error
    return TaskManager(include_path=folder)


def _check_examples(name: str, task: Any, shots: int) -> None:
    config, given = task.config, task.config.fewshot_config
    default = config.training_split or config.validation_split or config.test_split
    source = given.split or (None if given.samples else default)
    shared = source == (config.test_split or config.validation_split)
    most = max(0, len(task.fewshot_docs() or ()) - shared)
    if shots > most:
        raise InputError(f"--shots: {name} has only {most} examples to show, not {shots}.")
    if shared:  # The harness keeps a question out of its own examples only if these two are equal.
        given.split = config.test_split


def _check(name: str, task: Any, shots: int | None) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"--tasks: {name} needs images or sound, and only text can be evaluated.")
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(
            f"--tasks: {name} runs code that the model writes. To allow that, call lm_eval.simple_evaluate "
            "with confirm_run_unsafe_code=True."
        )
    own = task.get_config("num_fewshot")
    if (shots := own if shots is None else shots) and own != 0:
        _check_examples(name, task, shots)


def open_tasks(names: Sequence[str], folder: str | None, shots: int | None) -> Tasks:
    """`folder` holds further tasks, as YAML files."""
    require_lm_eval()
    manager = _index(names, folder)
    chosen: list[Any] = []
    owners: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks, 1)
            hint = f"Did you mean {near[0]}?" if near else "For your own, add --task-dir DIR."
            raise InputError(f"--tasks: there is no task {name!r}. {hint}")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                loaded = manager.load([name])
        except Exception as error:  # From a template, a task's own code, the disk or the hub.
            raise InputError(f"--tasks: {name} cannot be loaded: {type(error).__name__}: {error}") from error
        for member, task in loaded["tasks"].items():
            if owners.setdefault(member, name) != name:
                raise InputError(f"--tasks: {owners[member]} and {name} both hold {member}. Leave one out.")
            _check(member, task, shots)
        chosen += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
    return Tasks(chosen, manager, shots)


@contextlib.contextmanager
def _blaming_the_task() -> Iterator[None]:
    """For an error that never passed through the model: one of a template, a document or a metric."""
    try:
        yield
    except Exception as error:
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        if any(file.endswith("harness.py") for file in files):
            raise
        raise InputError(f"--tasks: a document or metric fails: {type(error).__name__}: {error}") from error


def run_tasks(model: Any, tasks: Tasks, limit: int | None) -> dict[str, Any]:
    """The fields of `k3train eval --json`, under the harness's names. `model` is a `HarnessModel`."""
    import lm_eval

    with contextlib.redirect_stdout(sys.stderr), _blaming_the_task():
        found = lm_eval.simple_evaluate(
            model=model,
            tasks=tasks.chosen,
            task_manager=tasks.manager,
            num_fewshot=tasks.shots,
            limit=limit,
            bootstrap_iters=_BOOTSTRAP_DRAWS,
            log_samples=False,
        )
    if empty := [
        name for name, count in (found or {}).get("n-samples", {}).items() if not count["effective"]
    ]:
        raise InputError(f"--tasks: {empty[0]} scored nothing. Does its metric_list suit its output_type?")
    # The harness gives nothing to a process whose launcher has set LOCAL_RANK above 0.
    return {name: (found or {}).get(name, {}) for name in ("results", "n-shot", "n-samples", "versions")}
