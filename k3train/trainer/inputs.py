"""Opens and checks what a run reads, before anything is compiled or written. It needs no JAX."""

import dataclasses
import importlib.metadata
import importlib.util
import os
from collections.abc import Collection
from typing import Any

from etils import epath

from k3train import __version__, storage
from k3train.checkpoint.base import Base, find_base
from k3train.checkpoint.metadata import Metadata, read_tokenizer
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.code import fingerprint
from k3train.config.files import load_config
from k3train.config.parse import to_dict
from k3train.config.qat import QatConfig
from k3train.config.schema import Config
from k3train.console import log
from k3train.data.loader import own_tokenizer
from k3train.errors import InputError
from k3train.objectives.data import Dataset
from k3train.objectives.registry import objective_for
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import load_tokenizer, with_chat_tokens
from k3train.trainer import finetune, guards
from k3train.trainer.start import Start, newest_good, open_branch, read_start, refuse_foreign

Src = str | os.PathLike | None


@dataclasses.dataclass(frozen=True)
class Inputs:
    config: Config
    """With the model section of `init_from`, if there is one."""
    tokenizer: Tokenizer
    data: Dataset
    init_from: str | None
    branch: epath.Path | None = None
    """Another run's checkpoint, to go on from while the workdir has none."""
    branch_from: str | None = None
    """That run, as the user named it."""
    before: Config | None = None
    """The config that the run had until this command."""
    done: int = 0
    position: dict[str, Any] | None = None
    """The steps done and the data position of the newest checkpoint, or of the branch's."""
    base: Base | None = None
    """The frozen model under an adapter."""

    def facts(self) -> dict[str, Any]:
        """What all hosts must agree on."""
        return to_dict(self.config) | {
            "version": {"k3train": __version__, "jax": importlib.metadata.version("jax")},
            "--init-from": self.init_from,
            "--branch-from": self.branch and str(self.branch),
            "the adapter's base": self.base and self.base.fingerprint,
            "tokenizer": self.tokenizer.identity,
            "content of": self.data.content | {name: fingerprint(name) for name in self.config.user_code},
        }


def _with_data(
    config: Config,
    tokenizer: Tokenizer,
    init_from: str | None,
    saved: Any = None,
    counted: float | None = None,
) -> Inputs:
    """`counted` is the number of epochs that `train.steps` already stands for."""
    data = objective_for(config).dataset(tokenizer, saved, init_from)
    if config.train.epochs not in (None, counted):
        data.lasting(config := finetune.in_steps(config, data, saved is None))
    return Inputs(config, tokenizer, data, init_from)


def _keeping_qat(config: Config, theirs: QatConfig, named: Collection[str]) -> Config:
    """Each key of `qat` that is neither named nor set takes the value in `theirs`."""
    own = {
        name: value
        for name, value in vars(config.qat).items()
        if f"qat.{name}" in named or value != getattr(QatConfig, name)
    }
    return dataclasses.replace(config, qat=dataclasses.replace(theirs, **own))


def _cooling_from(config: Config, step: int | None) -> Config:
    """Fills in the start of a cooldown that was given only its length."""
    if not config.cooldown.wanted or config.cooldown.start_step:
        return config
    if step is None:
        raise InputError(
            "cooldown.start_step: set it, or name the checkpoint to cool down with --branch-from."
        )
    return load_config(
        dataclasses.replace(config, cooldown=dataclasses.replace(config.cooldown, start_step=step))
    )


def _resumed(
    config: Config,
    named: Collection[str],
    init_from: str | None,
    workdir: epath.Path,
    start: Start,
    metadata: Metadata,
    saved: Tokenizer,
) -> Inputs:
    before = load_config(start.config)
    if init_from is not None:
        if init_from != metadata.progress["init_from"]:
            raise InputError(
                f"--init-from: {workdir} already holds a run that did not start from {init_from}. Use a new "
                "workdir, or leave the flag out to resume that run."
            )
        asked, config = config, dataclasses.replace(config, model=metadata.model)
        has_grown = asked.model.vocab_size < saved.vocab_size
        checked = set(named) - {"model.vocab_size"} if has_grown else named
        guards.refuse_other_model(asked, config, checked, init_from)
        config = load_config(_keeping_qat(config, before.qat, named))
    config = finetune.as_begun(config, before)
    guards.refuse_other_state(config, metadata, workdir)
    config = _cooling_from(config, metadata.config["cooldown"]["start_step"])
    guards.refuse_unasked(config, start, named, workdir)
    try:
        tokenizer = saved if config.data.tokenizer == "auto" else load_tokenizer(config.data.tokenizer)
    except InputError as error:
        if config.data.tokenizer != metadata.config["data"]["tokenizer"]:
            raise
        log.warning(f"{error} Using the checkpoint's own copy.")
        tokenizer = saved
    tokenizer, progress = saved if saved.reads(tokenizer.identity) else tokenizer, metadata.progress
    base = find_base(open_source(workdir).steps[0], metadata) if metadata.base else None
    inputs = _with_data(config, tokenizer, progress["init_from"], progress["data"], before.train.epochs)
    return dataclasses.replace(
        inputs, before=before, done=progress["step"], position=progress["data"], base=base
    )


def _branched(config: Config, named: Collection[str], branch_from: str) -> Inputs:
    def read(step: ModelSource) -> tuple[epath.Path, Metadata, Tokenizer]:
        return step.path, (metadata := step.metadata()), read_tokenizer(step.path, metadata)

    source = open_branch(branch_from)
    step, metadata, tokenizer = source.from_newest(read)
    # A cooldown is what a branch is for, and the other run's checkpoints are left alone.
    config, named = _cooling_from(config, metadata.progress["step"]), [*named, "cooldown", "checkpoint"]
    inputs = _resumed(config, named, None, source.path, Start.of(metadata, source.path), metadata, tokenizer)
    if inputs.config.last_step <= metadata.progress["step"]:
        raise InputError(
            f"--branch-from: {step} is already at this config's last step, {inputs.config.last_step}. Set "
            "cooldown.steps, or a larger train.steps."
        )
    return dataclasses.replace(inputs, branch=step, branch_from=branch_from)


def _inherited_tokenizer(config: Config, source: ModelSource) -> tuple[Tokenizer, Tokenizer]:
    """That of the weights, and the run's, which may have the chat tokens added."""
    theirs, name = source.tokenizer(), config.data.tokenizer
    if not theirs and name == "auto":
        raise InputError(f"data.tokenizer: {source.path} holds none. Name the one that it was trained with.")
    ours = theirs if theirs and name == "auto" else load_tokenizer(name)
    if theirs and theirs.reads(ours.identity):
        ours = theirs
    elif theirs and not ours.reads(theirs.identity):
        raise InputError(
            f"data.tokenizer: {source.path} was trained with {theirs.identity}, not {ours.identity}. "
            f"Set it to {source.steps[0] / 'tokenizer' if source.steps else source.path}."
        )
    return theirs or ours, with_chat_tokens(ours) if config.chats else ours


def _from_weights(config: Config, named: Collection[str], init_from: str) -> Inputs:
    source = open_source(init_from)
    if config.model.mtp_layers > (theirs := source.model_config()).mtp_layers:
        log.warning(f"{init_from} has no MTP layer, so this run's starts from fresh weights.")
    mtp_layers = max(0 if "model.mtp_layers" in named else theirs.mtp_layers, config.model.mtp_layers)
    model = dataclasses.replace(theirs, mtp_layers=mtp_layers, draft=config.model.draft)
    asked, config = config, dataclasses.replace(config, model=model)
    guards.refuse_other_model(asked, config, named, init_from)
    before, tokenizer = _inherited_tokenizer(config, source)
    config = finetune.with_new_tokens(config, before, tokenizer)
    config = finetune.for_adapter(config, tokenizer, bool(theirs.mtp_layers))
    inputs = _with_data(
        load_config(_keeping_qat(config, source.qat() or QatConfig(), named)), tokenizer, init_from
    )
    return dataclasses.replace(inputs, base=Base.of(source) if config.lora.rank else None)


def _fresh(config: Config, named: Collection[str], init_from: str | None) -> Inputs:
    config = _cooling_from(config, None)
    if config.lora.rank and init_from is None:
        raise InputError("lora.rank: an adapter needs a model to adapt. Name it with --init-from.")
    if init_from is None:
        inputs = _with_data(config, own_tokenizer(config), None)
    else:
        inputs = _from_weights(config, named, init_from)
    guards.refuse_idle(inputs.data, named)
    return inputs


def _absolute(src: Src) -> str | None:
    if src is None:
        return None
    return str(path) if storage.is_bucket(path := storage.as_path(src)) else os.path.abspath(path)


def workdir_path(workdir: str | os.PathLike) -> epath.Path:
    if not os.fspath(workdir):
        raise InputError("--workdir is empty. Name a folder.")
    return storage.as_path(workdir)


def open_inputs(
    config: Config,
    init_from: Src,
    workdir: epath.Path | None,
    branch_from: Src = None,
    named: Collection[str] = (),
) -> Inputs:
    """Refuses a config that the workdir's checkpoints, the source of the weights or the data do not fit.

    `named` holds the dotted keys that the command itself sets.
    """
    if config.monitor.wandb_project and importlib.util.find_spec("wandb") is None:
        raise InputError("monitor.wandb_project needs the wandb extra: pip install 'k3train[wandb]'")
    init_from, branch_from = _absolute(init_from), _absolute(branch_from)
    if init_from and branch_from:
        raise InputError("Give either --init-from, for weights alone, or --branch-from, for a whole run.")
    if workdir is not None:
        refuse_foreign(workdir)
    if workdir is not None and (newest := newest_good(workdir)):
        if branch_from not in (None, newest[0].progress["branch_from"]):
            raise InputError(
                f"--branch-from: {workdir} already holds a run that did not branch from {branch_from}. Use a "
                "new workdir, or leave the flag out to resume that run."
            )
        start = read_start(workdir) or Start.of(newest[0], workdir)
        inputs = _resumed(config, named, init_from, workdir, start, *newest)
    else:
        inputs = _branched(config, named, branch_from) if branch_from else _fresh(config, named, init_from)
    guards.refuse_unused(inputs.config, named)
    return inputs
