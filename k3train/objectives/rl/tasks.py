"""An RL run's data: environments with their efforts and teachers, and the order of their problems."""

import dataclasses
import functools

from rich.table import Column, Table
from rich.text import Text

from k3train.chat import xtml
from k3train.checkpoint.source import open_source
from k3train.config.schema import Config
from k3train.data.formats.chat_records import read_conversation
from k3train.data.loader.corpus import warn_of_epochs
from k3train.data.loader.order import permutation
from k3train.errors import InputError
from k3train.objectives.data import Dataset, Position
from k3train.objectives.rl.environment import Environment, Problem, open_environment
from k3train.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class Task:
    environment: Environment
    tokenizer: Tokenizer
    thinking: bool = True
    effort: str | None = None
    teacher: str | None = None
    suffix: str = ""
    """Tells apart tasks that would have one name."""

    @property
    def name(self) -> str:
        return self.environment.path.stem + (f"-{self.effort}" if self.effort else "") + self.suffix

    def prompt(self, problem: Problem) -> list[int]:
        """All that the policy sees of a problem."""
        given = problem.get("prompt") if isinstance(problem, dict) else None
        if not given or not isinstance(given, str | list):
            raise xtml.Malformed("it must be a dict whose `prompt` is a string or a list of messages")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        options = {
            "tools": self.environment.tools,
            "thinking": self.thinking,
            "reasoning_effort": self.effort,
        }
        conversation = read_conversation({"messages": messages, **options})
        return xtml.render(self.tokenizer, **conversation, prefix=True).ids.tolist()

    def check(self, seq_len: int, key: str) -> None:
        """That every prompt renders, and leaves room in a row. `key` is what sets `seq_len`."""
        if self.environment.has_world:
            raise InputError(
                f"{self.environment.path} has a WORLD, which only `k3train rollout --endpoint` and "
                "`--solver` run."
            )
        for split, problems in self.environment.problems.items():
            for index, problem in enumerate(problems):
                where = f"{self.environment.path}: problem {index} of {split!r}"
                try:
                    length = len(self.prompt(problem))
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
        cfg, opened = config.rl, functools.cache(open_environment)
        if config.model.vocab_size < tokenizer.vocab_size:
            raise InputError(f"model.vocab_size: must be at least the tokenizer's, {tokenizer.vocab_size}.")
        self.items = [
            Task(opened(teacher.environment), tokenizer, cfg.thinking, teacher.effort, teacher.path)
            for teacher in config.distill.teachers
        ] or [Task(opened(cfg.environment), tokenizer, cfg.thinking)]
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
        return {task.name: task.environment.fingerprint for task in self.items}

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
