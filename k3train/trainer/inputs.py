"""Opens and checks what a run reads, before anything is compiled or written."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
from typing import Any

import jax
from etils import epath

from k3train import __version__, storage
from k3train.checkpoint.load import open_source
from k3train.checkpoint.record import Damaged, Record, read_record, read_tokenizer
from k3train.checkpoint.steps import whole_steps
from k3train.config.files import load_config
from k3train.config.parse import differences, to_dict
from k3train.config.qat import QatConfig
from k3train.config.schema import Config
from k3train.console import console
from k3train.data.corpus import Corpus
from k3train.data.stream import Stream
from k3train.data.tokenizers import Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.mesh import fit_config

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    config: Config
    """With the model section of `init_from`, if there is one."""
    corpus: Corpus
    init_from: str | None

    def stream(self, position: dict[str, Any] | None = None) -> Stream:
        cfg = self.config.train
        return self.corpus.stream(
            batch_size=cfg.batch_size, seq_len=cfg.seq_len, seed=cfg.seed, resume=position
        )

    def facts(self) -> dict[str, Any]:
        """What all hosts must agree on."""
        return to_dict(self.config) | {
            "version": {"k3train": __version__, "jax": jax.__version__},
            "--init-from": self.init_from,
            "tokenizer": self.corpus.tokenizer.identity,
            "content of": {item.name: item.source.fingerprint for item in self.corpus.ingredients},
        }


def _newest(workdir: epath.Path) -> tuple[Record, Tokenizer] | None:
    folder = workdir / "checkpoints"
    for step in reversed(whole_steps(folder)):
        with contextlib.suppress(Damaged):  # Restoring reports it.
            record = read_record(folder / str(step))
            return record, read_tokenizer(folder / str(step), record)
    return None


def _refuse_changes(config: Config, record: Record, workdir: epath.Path) -> None:
    def fixed(model: Any, optimizer: str) -> dict[str, Any]:
        return {"model": to_dict(model.simplified()), "optimizer": {"name": optimizer}}

    old = fixed(record.model, record.config["optimizer"]["name"])
    if changes := "".join(
        f"\n  {line}" for line in differences(old, fixed(config.model, config.optimizer.name))
    ):
        raise InputError(
            f"{workdir} holds a run that cannot go on with these changes:{changes}\nUndo them, resume with "
            f"--config {workdir / 'config.yaml'}, or use a new workdir."
        )


def _warn_if_rounding_changes(source: str, old: QatConfig | None, new: QatConfig, step: int) -> None:
    """QAT is often switched on by an override, which is easily left out of the next command."""
    if old and (not new.covers(step) or dataclasses.replace(new, start_step=old.start_step) != old):
        change = "will round them by other rules" if new.covers(step) else f"will not, at step {step}"
        log.warning(
            f"{source} runs with quantised experts, but this run {change}. To keep them as they are, set "
            f"qat.start_step=0, qat.weight_rule={old.weight_rule} and "
            f"qat.activation_rule={old.activation_rule}."
        )


def _resumed(
    config: Config, init_from: str | None, workdir: epath.Path, record: Record, saved: Tokenizer
) -> Inputs:
    if init_from is not None:
        if init_from != record.progress["init_from"]:
            raise InputError(
                f"--init-from: {workdir} already holds a run that did not start from {init_from}. Use a new "
                "workdir, or leave the flag out to resume that run."
            )
        config = load_config(dataclasses.replace(config, model=record.model))
    _refuse_changes(config, record, workdir)
    _warn_if_rounding_changes(str(workdir), record.qat, config.qat, record.progress["step"] + 1)
    try:
        tokenizer = load_tokenizer(config.data.tokenizer)
    except InputError as error:
        if config.data.tokenizer != record.config["data"]["tokenizer"]:
            raise
        log.warning(f"{error} Using the checkpoint's own copy.")
        tokenizer = saved
    return Inputs(
        config, Corpus(config.data, config.model.vocab_size, tokenizer), record.progress["init_from"]
    )


def _fresh(config: Config, init_from: str | None) -> Inputs:
    tokenizer = load_tokenizer(config.data.tokenizer)
    if init_from is not None:
        source = open_source(init_from)
        config = load_config(dataclasses.replace(config, model=source.model_config()))
        if (theirs := source.tokenizer()) and theirs.identity != tokenizer.identity:
            raise InputError(
                f"data.tokenizer: {init_from} was trained with {theirs.identity}, not {tokenizer.identity}. "
                f"Set it to {source.steps[0] / 'tokenizer' if source.steps else init_from}."
            )
        _warn_if_rounding_changes(init_from, source.qat(), config.qat, 1)
    return Inputs(config, Corpus(config.data, config.model.vocab_size, tokenizer), init_from)


def open_inputs(config: Config, init_from: str | os.PathLike | None, workdir: epath.Path | None) -> Inputs:
    """Refuses a config that the workdir's checkpoints, the source of the weights or the data do not fit."""
    if config.monitor.wandb_project and importlib.util.find_spec("wandb") is None:
        raise InputError("monitor.wandb_project needs the wandb extra: pip install 'k3train[wandb]'")
    if init_from is not None:
        path = storage.as_path(init_from)
        init_from = str(path) if storage.is_bucket(path) else os.path.abspath(path)
    if workdir is not None and (newest := _newest(workdir)):
        return _resumed(config, init_from, workdir, *newest)
    return _fresh(config, init_from)


def check(config: Config, init_from: str | None, devices: int | None, workdir: str | None) -> None:
    """All the checks that need no device. A local workdir is read, in case the run is one that resumes."""
    if devices is not None:
        fit_config(config, devices)
    local = storage.as_path(workdir) if workdir and not storage.is_bucket(workdir) else None
    inputs = open_inputs(config, init_from, local)
    stream = inputs.stream()
    stream.batch(0, slice(1))
    console.print(inputs.corpus.describe(stream, config.train.steps))
    log.info("The config and the data are in order.")
