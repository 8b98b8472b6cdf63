"""What both jobs share. A job is also a step of a datatrove pipeline, whose tasks are its shards."""

import abc
import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from rich import progress

from k3train.console import console
from k3train.errors import InputError, K3Error


def require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise InputError(f"This needs {missing[0]}, of the synthesis extra: pip install 'k3train[synthesis]'")


@contextlib.contextmanager
def progress_bar(title: str, client: Any) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share that is done."""
    tokens = progress.TextColumn("{task.fields[client].tokens:,} tokens")
    columns = progress.BarColumn(), progress.TaskProgressColumn(), tokens, progress.TimeRemainingColumn()
    with progress.Progress(title, *columns, console=console, refresh_per_second=2) as bar:
        task = bar.add_task("", total=1, client=client)
        yield lambda done: bar.update(task, completed=done)
        bar.update(task, completed=1)


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A model behind OpenAI's API. It holds no secret, as executors save their pipelines."""

    url: str
    model: str

    def __post_init__(self) -> None:
        with contextlib.suppress(ValueError):
            parts = urlsplit(self.url)
            if (
                parts.scheme in ("http", "https")
                and parts.hostname
                and parts.port != 0
                and "@" not in parts.netloc
            ):
                return
        raise InputError(
            "An endpoint must be a URL such as http://127.0.0.1:8000/v1, with no password in it."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(abc.ABC):
    out: str
    endpoint: Endpoint
    judge: Endpoint | None = None
    concurrency: int = 16
    budget: int | None = None
    """Tokens, in and out, over all runs into `out`. Each shard has an equal share."""
    max_tokens: int = 2048
    temperature: float = 0.8
    timeout: float = 300.0
    retries: int = 5
    seed: int = 0
    text_field: str = "text"
    skip_bad: bool = False

    def key_variables(self) -> dict[str, str]:
        """By URL, so that a key goes only where it is for."""
        return ({self.judge.url: "JUDGE_API_KEY"} if self.judge else {}) | {
            self.endpoint.url: "OPENAI_API_KEY"
        }

    @abc.abstractmethod
    def run(self, shard: int = 0, shards: int = 1) -> dict[str, Any]:
        """Goes on from wherever it was stopped. The figures are this shard's, over all its runs."""

    @abc.abstractmethod
    def estimate(self) -> dict[str, int]:
        """The requests and tokens of the whole job. Nothing is sent or written."""

    def __call__(self, data: Any, rank: int, world_size: int) -> None:
        # Else the executor would mark the task as done.
        if not self.run(rank, world_size)["complete"]:
            raise K3Error(f"Shard {rank} has used its share of the budget.")
