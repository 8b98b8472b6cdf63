"""A model by itself, stored as a step is, but with no run's config or optimiser state."""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from k3train import storage
from k3train.checkpoint.arrays import array_handler, orbax_checkpointer, save_args
from k3train.checkpoint.buckets import orbax_path
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.load import CarriedTokenizer
from k3train.checkpoint.metadata import METADATA, TOKENIZER, Metadata, digest
from k3train.checkpoint.source import open_tokenizer
from k3train.config.parse import to_dict
from k3train.config.qat import QatConfig
from k3train.core.params import values
from k3train.errors import InputError, K3Error
from k3train.execution.convert import plain_weights
from k3train.execution.model import Model
from k3train.runtime import hosts


def _weights(model: Model) -> dict[str, jax.Array]:
    weights, like = plain_weights(model), values(Model(model.cfg))
    for name in like | weights:
        if name not in like or name not in weights or weights[name].shape != like[name].shape:
            raise InputError(f"{name} is not as the model's config says, so it could not be loaded again.")
    weights = {name: jnp.asarray(x, like[name].dtype) for name, x in weights.items()}
    if jax.process_count() > 1:  # Orbax refuses an array that each process has its own copy of.
        everywhere = NamedSharding(jax.make_mesh((jax.device_count(),), ("all",)), PartitionSpec())
        for name, x in weights.items():
            weights[name] = jax.device_put(hosts.on_host(x), everywhere) if x.is_fully_addressable else x
    return weights


def save(model: Model, path: str | os.PathLike, *, tokenizer: str | os.PathLike | None = None) -> None:
    """Stores a model in a new or empty folder, whole or not at all. With several processes, all call it.

    `load`, `generate`, `eval`, `export` and `--init-from` read it, on any mesh.

    Args:
        tokenizer: A stored model that holds it, or anything that `data.tokenizer` takes. By default the one
            that the model was loaded or built with, if any.
    """
    with hosts.sync_errors():
        final = storage.as_path(path)
        if storage.listing(final) or (storage.exists(final) and not storage.is_dir(final)):
            raise InputError(f"{final} already exists, and is never overwritten. Delete it or name another.")
        given = tokenizer or model.own_tokenizer
        chosen = given.tokenizer if isinstance(given, CarriedTokenizer) else given and open_tokenizer(given)
    weights, real = _weights(model), epath.Path(os.path.realpath(final))
    # A bucket cannot rename a folder, but there nothing is a model until its metadata has been written.
    folder = final if storage.is_bucket(final) else real.parent / f".{real.name}.k3train-saving"
    rules = dataclasses.replace(model.setup.qat, start_step=0) if model.setup.qat else QatConfig()
    chats = isinstance(model.own_tokenizer, CarriedTokenizer) and model.own_tokenizer.chats
    config = {"model": to_dict(model.cfg), "qat": to_dict(rules), "chats": chats}
    described: Any = chosen.to_json() if chosen else None
    metadata = Metadata(config, {"step": 0}, {"weights": checksums(weights)}, described and digest(described))
    try:
        with orbax_checkpointer(array_handler(), folder) as orbax, orbax_path(folder / "weights") as place:
            orbax.save(place, args=save_args("weights", weights), force=True)
            orbax.wait_until_finished()
        with hosts.sync_errors():
            if hosts.is_leader():
                if described:
                    storage.write_atomically(folder / TOKENIZER, json.dumps(described))
                storage.write_atomically(folder / METADATA, json.dumps(metadata.to_json()))
                if folder != final:
                    storage.retry(final, lambda: os.rename(folder, real))
    except K3Error:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        failure = K3Error(f"{final} could not be written: {storage.reason(error)}")
        raise storage.fault(final, error) or failure from error
