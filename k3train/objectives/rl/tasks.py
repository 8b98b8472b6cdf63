"""An RL run's data: environments with their efforts and teachers, and the order of their problems."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.table import Column, Table
from rich.text import Text

from k3train.chat import xtml
from k3train.checkpoint.source import open_source
from k3train.config.posttrain import RlConfig
from k3train.config.schema import Config
from k3train.data.batch import Placed
from k3train.data.formats.chat_records import read_conversation
from k3train.data.formats.messages import joined
from k3train.data.images.chat import ChatImages, has_images
from k3train.data.loader.corpus import warn_of_epochs
from k3train.data.loader.order import permutation
from k3train.errors import InputError
from k3train.objectives.data import Dataset, Position
from k3train.objectives.rl.environment import Environment, Problem, open_environment
from k3train.objectives.rl.workers import Call, Workers
from k3train.tokenizers.base import Tokenizer

Harnesses = dict[str, list[dict[str, Any]]]
"""Each one's modules, by its name."""


class Shown(NamedTuple):
    """Tokens that the model reads, up to where it replies."""

    ids: list[int]
    images: Sequence[Placed] = ()


def read_harnesses(environment: Environment, names: Sequence[str], seconds: float) -> Harnesses:
    """In a worker, as they may have code of their own. With no names, a world gets the usual ones."""
    if not (names or environment.has_world):
        return {}
    with contextlib.closing(Workers(1, seconds)) as workers:
        found = workers.call(Call(str(environment.path), "episode.harnesses", [list(names)]))
    if found.error:
        raise InputError(found.error)
    return found.value


@dataclasses.dataclass(frozen=True)
class Task:
    environment: Environment
    tokenizer: Tokenizer
    thinking: bool = True
    effort: str | None = None
    teacher: str | None = None
    suffix: str = ""
    """Tells apart tasks that would have one name."""
    harnesses: Harnesses = dataclasses.field(default_factory=dict)
    images: ChatImages | None = None

    @property
    def name(self) -> str:
        return self.environment.path.stem + (f"-{self.effort}" if self.effort else "") + self.suffix

    @functools.cached_property
    def fingerprint(self) -> str:
        modules = hashlib.sha256(json.dumps(list(self.harnesses.values())).encode()).hexdigest()[:16]
        return self.environment.fingerprint + f" under {modules}" * bool(self.harnesses)

    def draw_harness(self, *seed: object) -> str | None:
        return random.Random(repr(seed)).choice(list(self.harnesses)) if self.harnesses else None

    def _spanned(self, messages: Sequence[Any]) -> list[Any]:
        if self.images:
            return [self.images.spanned(x) if isinstance(x, dict) else x for x in messages]
        if any(isinstance(x, dict) and has_images(x) for x in messages):
            raise InputError(
                f"{self.environment.path} shows images. Those need a model with a vision tower, and in "
                "training the objective rl with rl.images=true."
            )
        return list(messages)

    def _rendered(self, messages: Sequence[xtml.Message], **options: Any) -> Shown:
        ids = xtml.render(self.tokenizer, messages, **options, prefix=True).ids
        return Shown(ids.tolist(), self.images.placed(ids, messages) if self.images else [])

    def shown(self, messages: Sequence[xtml.Message], tools: Sequence[xtml.Message] | None = None) -> Shown:
        """What follows a reply; or with `tools`, which may be none, the start of a context."""
        parts = [x | {"content": joined(x["content"])} for x in self._spanned(messages)]
        opening = {} if tools is None else {"tools": tools, "effort": self.effort}
        return self._rendered(parts, thinking=self.thinking, **opening)

    def prompt(self, problem: Problem) -> Shown:
        """All that the policy sees of a problem, if there is no harness."""
        given = problem.get("prompt") if isinstance(problem, dict) else None
        if not given or not isinstance(given, str | list):
            raise xtml.Malformed("it must be a dict whose `prompt` is a string or a list of messages")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else self._spanned(given)
        options = {
            "tools": self.environment.tools,
            "thinking": self.thinking,
            "reasoning_effort": self.effort,
        }
        return self._rendered(**read_conversation({"messages": messages, **options}))

    def check(self, seq_len: int, key: str) -> None:
        """That every prompt renders, and leaves room in a row. `key` is what sets `seq_len`."""
        if self.environment.has_world:  # Its prompts come from `setup`, and are checked as they come.
            return
        for split, problems in self.environment.problems.items():
            for index, problem in enumerate(problems):
                where = f"{self.environment.path}: problem {index} of {split!r}"
                try:
                    length = len(self.prompt(problem).ids)
                except (xtml.Malformed, KeyError, TypeError, AttributeError) as error:
                    raise InputError(f"{where} has a bad prompt: {error}.") from error
                if length >= seq_len:
                    raise InputError(
                        f"{where} has {length} tokens, which leave no room in {key} ({seq_len})."
                    )


def check_frozen_model(key: str, src: str, tokenizer: Tokenizer) -> None:
    """That a teacher or a reference model is there, and reads the same ids."""
    try:
        source = open_source(src)
        theirs, known = source.tokenizer(), source.model_config().vocab_size
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if theirs and theirs.identity == tokenizer.extends and known < tokenizer.vocab_size:
        raise InputError(
            f"{key}: {src} has no rows for the chat tokens. Fine-tune it on conversations first."
        )
    if (theirs and not tokenizer.reads(theirs.identity)) or known < tokenizer.vocab_size:
        raise InputError(f"{key}: {src} was not trained with this run's tokenizer, {tokenizer.identity}.")


class PromptSet(Dataset):
    """The tasks of a run, and the models that it consults."""

    def __init__(self, config: Config, tokenizer: Tokenizer, init_from: str | None) -> None:
        self.config, self.tokenizer = config, tokenizer
        cfg = config.rl
        if config.model.vocab_size < tokenizer.vocab_size:
            raise InputError(f"model.vocab_size: must be at least the tokenizer's, {tokenizer.vocab_size}.")
        if cfg.images and not config.model.vision:
            raise InputError("rl.images: the model has no vision tower.")
        vision = config.model.vision if cfg.images else None

        @functools.cache
        def task_for(name: str) -> Task:
            harnesses = read_harnesses(environment := open_environment(name), cfg.harness, cfg.timeout)
            images = ChatImages(tokenizer, vision, config.train.seq_len) if vision else None
            return Task(environment, tokenizer, cfg.thinking, harnesses=harnesses, images=images)

        self.items = [
            dataclasses.replace(task_for(teacher.environment), effort=teacher.effort, teacher=teacher.path)
            for teacher in config.distill.teachers
        ] or [task_for(cfg.environment)]
        names = [task.name for task in self.items]
        for index, task in enumerate(self.items):
            if names.count(task.name) > 1:
                self.items[index] = dataclasses.replace(task, suffix=f"-{index + 1}")
            task.check(config.train.seq_len, "train.seq_len")
            if task.teacher:
                check_frozen_model(f"distill.teachers[{index}].path", task.teacher, tokenizer)
        self.judged = not config.distill.teachers and self.items[0].environment.judges
        self.reference = None
        if cfg.budget or (self.judged and cfg.verbosity):
            if not (reference := cfg.reference or init_from):
                raise InputError(
                    "rl.reference: a budget or a judge needs the SFT model. Set it, or --init-from."
                )
            check_frozen_model("rl.reference", reference, tokenizer)
            self.reference = reference
        self._order = functools.lru_cache(2 * len(self.items))(permutation)

    @property
    def content(self) -> dict[str, str]:
        return {task.name: task.fingerprint for task in self.items}

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        cfg, environments = self.config.rl, [task.environment for task in self.items]
        if cfg.max_turns != RlConfig.max_turns and all(x.max_turns for x in environments):
            yield "rl.max_turns", "on a world that has MAX_TURNS"
        if cfg.sandbox != RlConfig.sandbox and not any(x.has_world for x in environments):
            yield "rl.sandbox", "on an environment with no WORLD"

    def problem(self, serial: int) -> tuple[Task, Problem]:
        """The run's `serial`-th prompt. Tasks take turns, and each is shuffled for every epoch."""
        turn, index = divmod(serial, len(self.items))
        problems = self.items[index].environment.problems["train"]
        epoch, place = divmod(turn, len(problems))
        order = self._order(len(problems), self.config.train.seed, epoch, index)
        return self.items[index], problems[order[place]]

    def preview(self, stage: int, done: int, position: Position) -> Table:
        return self.describe(self.config.steps * self.config.train.batch_size // self.config.rl.group_size)

    def describe(self, prompts: int) -> Table:
        numbers = (Column(text, justify="right") for text in ("problems", "held out", "epochs at the end"))
        table = Table("environment", *numbers, box=None, pad_edge=False)
        epochs = {}
        for task in self.items:
            train, test = map(len, task.environment.problems.values())
            epochs[task.name] = prompts / len(self.items) / train
            table.add_row(Text(task.name), f"{train:,}", f"{test:,}", f"{epochs[task.name]:,.2f}")
        warn_of_epochs(epochs)
        return table
