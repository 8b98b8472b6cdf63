"""The data of every stage of a run, and the stream of batches across their edges."""

from typing import Any

from k3train.config.schema import Config
from k3train.data.corpus import Corpus
from k3train.data.stream import Stream
from k3train.data.tokenizers import Tokenizer, load_tokenizer


def own_tokenizer(config: Config) -> Tokenizer:
    """For a run that inherits none from a checkpoint."""
    return load_tokenizer("bytes" if config.data.tokenizer == "auto" else config.data.tokenizer)


class Curriculum:
    """Opens all the stages' sources at once, so that a fault in the last one is not found weeks later."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None = None) -> None:
        self._config, self.tokenizer = config, tokenizer or own_tokenizer(config)
        self.stages = [config.stage(index) for index in range(len(config.spans))]
        opened: dict = {}
        self.corpora = [
            Corpus(stage.data, stage.model.vocab_size, self.tokenizer, stage, opened) for stage in self.stages
        ]

    @property
    def content(self) -> dict[str, str]:
        """Each source's fingerprint."""
        return {item.name: item.source.fingerprint for each in self.corpora for item in each.ingredients}

    def _open(self, index: int, position: dict[str, Any] | None, planned: bool = False) -> Stream:
        cfg = self.stages[index].train
        return self.corpora[index].stream(
            batch_size=cfg.batch_size, seq_len=cfg.seq_len, seed=cfg.seed, resume=position, planned=planned
        )

    def stream(
        self, done: int = 0, position: dict[str, Any] | None = None, batch: int | None = None
    ) -> Stream:
        """For a run that stood at `position` after `done` steps: the stream of `batch`, or of its next."""
        index = self._config.stage_of(done)
        stream = self._open(index, position)
        batch = stream.next_batch if batch is None else batch
        for span in self._config.spans[index:-1]:
            if batch < (edge := stream.next_batch + span.last - done):
                break
            index, done = index + 1, span.last
            stream = self._open(index, stream.position(edge), planned=True)
        return stream
