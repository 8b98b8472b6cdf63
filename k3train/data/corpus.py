"""The data that a config names, opened and checked: the trainer's one way in."""

from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from k3train.config.data import DataConfig, SourceConfig
from k3train.config.schema import Config
from k3train.data.held_out import HeldOut
from k3train.data.mixture import Ingredient
from k3train.data.opening import open_source
from k3train.data.position import Position, SourcePosition, resume_position
from k3train.data.rows import RowSource
from k3train.data.source import Source
from k3train.data.stream import Stream
from k3train.data.tokenizers import Tokenizer, load_tokenizer
from k3train.errors import InputError

MIN_TOKENS = 16


def _names(sources: tuple[SourceConfig, ...]) -> list[str]:
    short = [s.name or (PurePosixPath(s.path).name or s.path if s.path else "stdlib") for s in sources]
    return [
        name if source.name or short.count(name) == 1 else f"{name}-{i + 1}"
        for i, (name, source) in enumerate(zip(short, sources, strict=True))
    ]


class Corpus:
    """All the sources of a run. `tokenizer`, such as a checkpoint's own, replaces `config.tokenizer`.

    `run` is as for `open_source`. `opened` keeps sources for other stages of the same run.
    """

    def __init__(
        self,
        config: DataConfig,
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        run: Config | None = None,
        opened: dict[tuple, Source] | None = None,
    ) -> None:
        self._config, self._run, self._opened = config, run, {} if opened is None else opened
        self.tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        if vocab_size < self.tokenizer.vocab_size:
            raise InputError(
                f"model.vocab_size is {vocab_size}, but the tokenizer {config.tokenizer} has "
                f"{self.tokenizer.vocab_size} ids. Set it to at least that."
            )
        sources = config.mixture()
        # Through their decimal form, so that weights of 0.1 and 0.3 are the same mixture as 1 and 3.
        weights = [Fraction(str(source.weight)) for source in sources]
        self.ingredients: list[Ingredient] = []
        for name, source, weight in zip(_names(sources), sources, weights, strict=True):
            self.ingredients.append(self._open(name, source, weight / sum(weights)))

    def _open(self, name: str, config: SourceConfig, share: Fraction) -> Ingredient:
        where = config.path, config.text_field or self._config.text_field
        source = self._opened.get(where) or open_source(where[0], self.tokenizer, where[1], self._run)
        if not isinstance(source, RowSource):
            self._opened[where] = source
        if source.edges[-1] < MIN_TOKENS:
            raise InputError(
                f"{config.path} has only {source.edges[-1]} tokens; a source needs {MIN_TOKENS}."
            )
        for other in self.ingredients:
            if other.source.fingerprint == source.fingerprint:
                raise InputError(
                    f"data.sources: {other.name} and {name} hold the same data. List it only once."
                )
        return Ingredient(name, share, source, *source.split(self._config.held_out))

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
        sources = {
            item.source.fingerprint: SourcePosition(item.name, item.share) for item in self.ingredients
        }
        start = Position(self.tokenizer.identity, self._config.held_out, batch_size, seq_len, seed, sources)
        if resume is not None:
            start = resume_position(Position.from_json(resume), start, self._config.allow_change, planned)
        return Stream(self.ingredients, start, self._run.model.vision if self._run else None)

    def held_out(self, *, seq_len: int, batch_size: int, batches: int) -> dict[str, HeldOut]:
        """The evaluation batches of each source that has any."""
        return {
            item.name: HeldOut(
                item.source, item.held_out, seq_len=seq_len, batch_size=batch_size, batches=batches
            )
            for item in self.ingredients
            if item.held_out.size
        }

    def describe(self, stream: Stream, batches_left: int) -> Table:
        """Each source's size and weight, and how often it will have been read by the end of the run."""
        now, end = (stream.advanced(stream.next_batch + more) for more in (0, max(batches_left, 0)))
        headings = ("documents", "tokens", "held out", "weight", "epochs done", "at the end")
        table = Table(
            "source", *(Column(text, justify="right") for text in headings), box=None, pad_edge=False
        )
        for item in self.ingredients:
            sizes = (item.source.documents, item.train.size, item.held_out.size)
            epochs = (at.tokens_read(item.source.fingerprint) / item.train.size for at in (now, end))
            table.add_row(
                Text(item.name),
                *(f"{size:,}" if size < 1e9 else f"{size / 1e9:,.1f}B" for size in sizes),
                f"{float(item.share):.1%}",
                *(f"{count:,.2f}" for count in epochs),
            )
        return table
