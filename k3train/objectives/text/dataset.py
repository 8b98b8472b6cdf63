"""The documents or conversations of every stage."""

from collections.abc import Iterator

from rich.table import Table

from k3train.config.data import DataConfig
from k3train.config.schema import Config
from k3train.data.loader import Loader
from k3train.errors import InputError
from k3train.objectives.data import Dataset, Position
from k3train.tokenizers.base import Tokenizer


class TextDataset(Loader, Dataset):
    def __init__(self, config: Config, tokenizer: Tokenizer, position: Position) -> None:
        self.config, named = config, [config.stage(index).data for index in range(len(config.spans))]
        # The default data are a few megabytes, which a run of this size would repeat thousands of times.
        if position is None and config.cluster.accelerator and not all(x.path or x.sources for x in named):
            raise InputError(
                "data.path: this config is sized for accelerators, and names no data. Give yours, such as "
                "--config.data.path=/data/corpus. To try a machine on Python's standard library, give "
                "--config.data.sources='[{name: stdlib}]'."
            )
        super().__init__(config, tokenizer, position)

    def preview(self, stage: int, done: int, position: Position) -> Table:
        span = self.config.spans[stage]
        before = max(span.first - 1, done)
        stream = self.stream(done, position, (position["next_batch"] if position else 0) + before - done)
        stream.batch(stream.next_batch, slice(1))
        if stage == self.config.stage_of(done + 1):
            self.warn_of_epochs(done, stream)
        return self.corpora[stage].describe(stream, span.last - before)

    def epoch_tokens(self) -> int:
        return sum(item.train.size for item in self.corpora[0].components)

    def lasting(self, config: Config) -> None:
        self.config = self._config = config

    def can_evaluate(self) -> bool:
        return bool(self.corpora[-1].eval_sets)

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        if not self.config.chats and self.config.data.too_long != DataConfig.too_long:
            yield "data.too_long", "on documents, which go on in the next row"
        is_set = self.config.data.held_out not in (0, DataConfig.held_out)
        if is_set and all(corpus.has_own_splits for corpus in self.corpora):
            yield "data.held_out", "when every source has a validation split"
