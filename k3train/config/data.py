"""The `data` section."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.fields import key, required


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    """One source of a mixture."""

    path: str | None = key(None, "As `data.path`. With none, Python's standard library.")
    weight: float = key(1.0, "Its share of the tokens is this over the sum of the weights.", above=0)
    name: str | None = key(None, "Its name in tables and metrics. By default, the last part of its path.")
    text_field: str | None = key(None, "Replaces `data.text_field` for this source.")


@dataclasses.dataclass(frozen=True)
class ValidationConfig:
    """A set that is evaluated and never trained on."""

    path: str = required("As `data.path`. Of a data set with several splits, `validation` is read.")
    name: str | None = key(None, "Its name in `eval_sources`. By default, the last part of its path.")
    text_field: str | None = key(None, "Replaces `data.text_field` for this set.")


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """What to train on."""

    path: str | None = key(
        None,
        "One source: a file, folder or glob of documents, `hf://datasets/OWNER/NAME`, a token store, or a "
        "Megatron prefix. `#config=NAME` and `#split=NAME` after it choose a part of a data set. "
        "With neither this nor `sources`, Python's standard library.",
    )
    sources: tuple[SourceConfig, ...] = key((), "A weighted mixture, in place of `path`.")
    validation: tuple[ValidationConfig, ...] = key(
        (), "Further sets to evaluate, each with its own loss. They may change when a run resumes."
    )
    tokenizer: str = key(
        "bytes",
        "`bytes`; a `tokenizer.json` or K3's `tiktoken.model`, or a folder that holds one; a token store, "
        "for the tokenizer that made it; a name on the Hugging Face hub; or `auto`, for that of "
        "`--init-from`, and `bytes` without one.",
    )
    format: Literal["auto", "text", "chat"] = key(
        "auto",
        "Whether files hold documents or conversations. `auto`: conversations if the objective is `sft`. "
        "The objective `dpo` always reads preference pairs.",
    )
    too_long: Literal["trim", "drop", "error"] = key(
        "trim",
        "For a conversation longer than a row. `trim` ends it after the last whole reply that fits, and "
        "leaves it out if none does; `drop` leaves it out; `error` stops the run before it starts. A "
        "preference pair is never trimmed.",
    )
    text_field: str = key("text", "The field of a JSON record, or the Parquet column, that holds the text.")
    held_out: float = key(
        0.01,
        "The share of each source kept for evaluation and never trained on; 0 for none. A source with a "
        "validation split is evaluated on that instead. Any value above 0 holds out the same twentieth of "
        "the standard library's files.",
        least=0,
        most=0.5,
    )
    allow_change: bool = key(
        False,
        "Resume although the sources, weights, batch size, sequence length or seed have changed. Unchanged "
        "sources go on with exactly their unread text; new or edited ones start from their beginning.",
    )

    def mixture(self) -> tuple[SourceConfig, ...]:
        """The sources, whichever key gave them."""
        return self.sources or (SourceConfig(path=self.path),)

    def problems(self) -> Iterator[str]:
        """Cross-field errors, each starting with the dotted key it concerns."""
        if self.path is not None and self.sources:
            yield "data.path: give either this or data.sources, not both"
        if any(source.path == "" for source in self.mixture()):
            yield f"data.{'sources' if self.sources else 'path'}: a path is empty"
        names = [source.name for source in self.sources if source.name is not None]
        for name in sorted({name for name in names if names.count(name) > 1}):
            yield f"data.sources: more than one source is named {name!r}"
        if any(not each.path for each in self.validation):
            yield "data.validation: a path is empty"
        own = [each.name for each in self.validation if each.name is not None]
        for name in sorted({name for name in own if (names + own).count(name) > 1}):
            yield f"data.validation: another set or source is also named {name!r}"
