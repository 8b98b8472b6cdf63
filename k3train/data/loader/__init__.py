"""From a config to batches, in an order that a checkpoint can resume.

`Loader(config).stream().batch(n)` takes these steps:

1. `corpus` opens each source through `factory`, and `holdout` sets its evaluation text aside.
2. `mixture` gives each row of the batch a source, and `order` gives it ranges of that source's tokens.
3. `stream` reads them, and packs them into a `Batch`.

`position` is what a checkpoint records of all this.
"""

from typing import Any

from k3train.config.schema import Config
from k3train.data.loader.corpus import Corpus, warn_of_epochs
from k3train.data.loader.holdout import Holdout
from k3train.data.loader.stream import Stream
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import load_tokenizer, with_chat_tokens


def own_tokenizer(config: Config) -> Tokenizer:
    """For a run that inherits none from a checkpoint. It has the chat tokens if the run needs them."""
    tokenizer = load_tokenizer("bytes" if config.data.tokenizer == "auto" else config.data.tokenizer)
    return with_chat_tokens(tokenizer) if config.chats else tokenizer


class Loader:
    """The data of every stage of a run, and the stream of batches across their edges.

    All sources are opened at once, so that a fault in the last stage is not found weeks later.
    `saved_position` is that of the checkpoint to go on from, which settles what is held out.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer | None = None, saved_position: dict[str, Any] | None = None
    ) -> None:
        self._config, self.tokenizer = config, tokenizer or own_tokenizer(config)
        self.stages = [config.stage(index) for index in range(len(config.spans))]
        holdout = Holdout(config.data, saved_position)
        self.corpora = [
            Corpus(stage.data, stage.model.vocab_size, self.tokenizer, stage, holdout)
            for stage in self.stages
        ]

    @property
    def content(self) -> dict[str, str]:
        """The fingerprint of each source, and of each set that is evaluated."""
        trained = {x.name: x.source.fingerprint for each in self.corpora for x in each.components}
        scored = (x for each in self.corpora for x in each.eval_sets if not x.is_held_out)
        return trained | {f"the validation set {x.name}": x.source.fingerprint for x in scored}

    def warn_of_epochs(self, done: int = 0, stream: Stream | None = None) -> None:
        """By the end of the last stage. `stream` is that of the step after `done`."""
        stream, index = stream or self.stream(), self._config.stage_of(done + 1)
        last = stream.next_batch + max(self._config.last_step - done, 1) - 1
        end = self._onward(stream, index, done, last).advanced(last + 1)
        warn_of_epochs({name: count for each in self.corpora for name, count in each.epochs(end).items()})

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
        return self._onward(stream, index, done, stream.next_batch if batch is None else batch)

    def _onward(self, stream: Stream, index: int, done: int, batch: int) -> Stream:
        for span in self._config.spans[index:-1]:
            if batch < (edge := stream.next_batch + span.last - done):
                break
            index, done = index + 1, span.last
            stream = self._open(index, stream.position(edge), planned=True)
        return stream
