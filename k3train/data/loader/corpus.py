"""The data that a config names, for one stage of a run, opened and checked."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rich.table import Column, Table
from rich.text import Text

from k3train.config.data import DataConfig, SourceConfig, ValidationConfig
from k3train.config.schema import Config
from k3train.console import log
from k3train.data.loader.factory import SourceFactory
from k3train.data.loader.holdout import Holdout
from k3train.data.loader.mixture import Component
from k3train.data.loader.position import Position, SourcePosition, resume_position
from k3train.data.loader.stream import EvalBatches, Stream
from k3train.data.sources.base import DataSource, PackedSource
from k3train.data.sources.spans import Spans
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import load_tokenizer

MIN_TOKENS = 16
# Up to here, repeated text is nearly as good as new (Muennighoff et al. 2023, arXiv:2305.16264).
MANY_EPOCHS = 4


class EvalSet(NamedTuple):
    """Text that is scored and never trained on."""

    name: str
    share: Fraction  # of the overall figures: its source's weight, or 0 for a set of `data.validation`
    source: DataSource
    blocks: Spans
    is_held_out: bool  # from a source that is trained on, so that it changes with that source


def warn_of_epochs(epochs: dict[str, float], remedy: str = "Add data, or train for fewer steps.") -> None:
    """`epochs` is by source, at the end of the run."""
    if many := [f"{name} {count:,.1f} times" for name, count in epochs.items() if count > MANY_EPOCHS]:
        log.warning(
            f"This run reads {', '.join(many)}. Past about {MANY_EPOCHS} epochs a model gains little from "
            f"the same data, and starts to memorise it. {remedy}"
        )


def _names(sources: Sequence[SourceConfig | ValidationConfig]) -> list[str]:
    short = [s.name or (PurePosixPath(s.path).name or s.path if s.path else "stdlib") for s in sources]
    return [
        name if source.name or short.count(name) == 1 else f"{name}-{i + 1}"
        for i, (name, source) in enumerate(zip(short, sources, strict=True))
    ]


class Corpus:
    """All the sources of a run. `tokenizer`, such as a checkpoint's own, replaces `config.tokenizer`.

    `run` is the stage's config, for the sources that pack their own rows. `holdout` is shared by the stages
    of a run, and needed if that resumes.
    """

    def __init__(
        self,
        config: DataConfig,
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        run: Config | None = None,
        holdout: Holdout | None = None,
    ) -> None:
        self._config, self._run, self._holdout = config, run, holdout or Holdout(config)
        self.tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        if vocab_size < self.tokenizer.vocab_size:
            raise InputError(
                f"model.vocab_size is {vocab_size}, but the tokenizer {config.tokenizer} has "
                f"{self.tokenizer.vocab_size} ids. Set it to at least that."
            )
        sources = config.mixture()
        # Through their decimal form, so that weights of 0.1 and 0.3 are the same mixture as 1 and 3.
        weights = [Fraction(str(source.weight)) for source in sources]
        self.components: list[Component] = []
        self.eval_sets: list[EvalSet] = []
        for name, source, weight in zip(names := _names(sources), sources, weights, strict=True):
            self._add_source(name, source, weight / sum(weights))
        for source in sources:
            self._holdout.check_apart(source.path)
        # Sources are named first, so that a new validation set renames none.
        for name, each in zip(_names(config.validation), config.validation, strict=True):
            self._add_validation(f"{name}-validation" if name in names else name, each)

    def _open(
        self, config: SourceConfig | ValidationConfig, name: str
    ) -> tuple[DataSource, DataSource | None]:
        """Once for all the stages, unless its rows depend on the stage."""
        field, holdout = config.text_field or self._config.text_field, self._holdout
        if opened := holdout.opened.get(key := (type(config), config.path, field)):
            return opened
        factory = SourceFactory(self.tokenizer, field)
        if self._run:
            factory = SourceFactory.for_run(self._run, self.tokenizer, field, by_content=holdout.version > 1)
        if isinstance(config, SourceConfig):
            opened = factory.for_training(name, config.path, holdout)
        else:
            opened = factory.for_eval(config.path), None
        if not any(isinstance(source, PackedSource) for source in opened):
            holdout.opened[key] = opened
        return opened

    def _add_source(self, name: str, config: SourceConfig, share: Fraction) -> None:
        source, validation = self._open(config, name)
        if source.edges[-1] < MIN_TOKENS:
            raise InputError(
                f"{config.path} has only {source.edges[-1]} tokens; a source needs {MIN_TOKENS}."
            )
        for other in self.components:
            if other.source.fingerprint == source.fingerprint:
                raise InputError(
                    f"data.sources: {other.name} and {name} hold the same data. List it only once."
                )
        train, held = self._holdout.split(name, source, has_validation=validation is not None)
        if not train.size:
            raise InputError(f"data.held_out: every document of {config.path} is the same, and held out.")
        self.components.append(Component(name, share, source, train, held))
        if validation:
            self.eval_sets.append(EvalSet(name, share, validation, validation.blocks, False))
        elif held.size:
            self.eval_sets.append(EvalSet(name, share, source, held, True))

    def _add_validation(self, name: str, config: ValidationConfig) -> None:
        source, _ = self._open(config, name)
        for item, own in zip(self.components, self._config.mixture(), strict=True):
            is_built_in = config.path.startswith("images:") and config.path == own.path
            if is_built_in or item.source.fingerprint == source.fingerprint:
                raise InputError(f"data.validation: {config.path} holds the data that {item.name} trains on.")
        if any(name == other.name for other in self.eval_sets):
            raise InputError(f"data.validation: two sets are called {name!r}. Give one another name.")
        self.eval_sets.append(EvalSet(name, Fraction(0), source, source.blocks, False))

    @property
    def has_own_splits(self) -> bool:
        """Whether every source has a validation split in place of held-out documents."""
        own = {item.name for item in self.eval_sets if not item.is_held_out}
        return all(item.name in own and not item.held_out.size for item in self.components)

    def stream(
        self,
        *,
        batch_size: int,
        seq_len: int,
        seed: int,
        resume: dict[str, Any] | None = None,
        planned: bool = False,
    ) -> Stream:
        """The batches, from the beginning or from a `Stream.position`. `planned` allows other settings."""
        holdout, sources = self._holdout, {}
        for item in self.components:
            key = item.source.fingerprint
            sources[key] = SourcePosition(item.name, item.share, held_out_by=holdout.rules.get(key, ""))
        settings = self.tokenizer.identity, self._config.held_out, batch_size, seq_len, seed
        start = Position(
            *settings, sources, version=holdout.version, kept_out=tuple(sorted(holdout.kept_out))
        )
        if resume is not None:
            if self.tokenizer.reads(resume.get("tokenizer", "")):
                resume = resume | {"tokenizer": self.tokenizer.identity}
            start = resume_position(Position.from_json(resume), start, self._config.allow_change, planned)
        return Stream(self.components, start, self._run.model.vision if self._run else None)

    def held_out(self, *, seq_len: int, batch_size: int, batches: int) -> dict[str, EvalBatches]:
        """The batches of each of `eval_sets`."""
        return {
            item.name: EvalBatches(item.source, item.blocks, seq_len, batch_size, batches)
            for item in self.eval_sets
        }

    def epochs(self, at: Position) -> dict[str, float]:
        """How often each source has been read, if the run has reached it."""
        reached = (x for x in self.components if x.source.fingerprint in at.sources)
        return {x.name: at.tokens_read(x.source.fingerprint) / x.train.size for x in reached}

    def describe(self, stream: Stream, batches_left: int) -> Table:
        """Each source's size and weight, and how often it will have been read by the end of the run.

        The caption counts the conversations and pairs that are shortened or left out.
        """
        now, end = (stream.advanced(stream.next_batch + more) for more in (0, max(batches_left, 0)))
        headings = ("documents", "tokens", "held out", "weight", "epochs done", "at the end")
        table = Table(
            "source", *(Column(text, justify="right") for text in headings), box=None, pad_edge=False
        )
        scored = {item.name: item.blocks.size for item in self.eval_sets}
        for item in self.components:
            table.add_row(
                Text(item.name),
                *map(_size, (item.source.documents, item.train.size, scored.get(item.name, 0))),
                f"{float(item.share):.1%}",
                *(f"{self.epochs(at)[item.name]:,.2f}" for at in (now, end)),
            )
        for each in self.eval_sets:
            if not each.share:
                table.add_row(Text(each.name), _size(each.source.documents), "0", _size(each.blocks.size))
        sources = {item.name: item.source for item in self.components}
        sources |= {f"{x.name} (validation)": x.source for x in self.eval_sets if not x.is_held_out}
        notes = [f"{name}: {said}." for name, x in sources.items() if (said := x.describe_losses())]
        table.caption, table.caption_justify = Text("\n".join(notes)) if notes else None, "left"
        return table


def _size(count: int) -> str:
    return f"{count:,}" if count < 1e9 else f"{count / 1e9:,.1f}B"
