"""Small checkpoints to export, saved without training."""

import json

import jax
from safetensors.numpy import load_file

from k3train.checkpoint.checkpointer import Checkpointer
from k3train.core.params import shardings
from k3train.execution.model import Model
from k3train.storage import as_path
from k3train.tokenizers.base import ByteTokenizer
from tests.toys import config, random_weights

INDEX = "model.safetensors.index.json"


def toy(**overrides):
    """Two layers, which have one sub-layer of each kind. No two sizes of an expert are equal."""
    sizes = {"num_hidden_layers": 2, "attn_res_block_size": 1, "num_experts": 4, "moe_intermediate_size": 64}
    return config(**{f"model__{key}": value for key, value in sizes.items()} | overrides)


def save(workdir, run, step=4, weights=None, mesh=None, tokenizer=None, **progress):
    model = Model(run.model)
    weights = weights or random_weights(model, step)
    arrays = jax.device_put(weights, shardings(model, mesh) if mesh else None)
    with Checkpointer(as_path(workdir) / "checkpoints", run, tokenizer or ByteTokenizer()) as saver:
        saver.save(step, {"weights": arrays}, {"step": step, **progress})
        saver.wait()
    return workdir


def stored(directory):
    """An export's tensors, as the `safetensors` library reads them, after checking its index."""
    index, tensors = json.loads((directory / INDEX).read_text()), {}
    for shard in directory.glob("*.safetensors"):
        found = load_file(shard)
        assert {index["weight_map"][name] for name in found} == {shard.name}
        tensors |= found
    assert tensors.keys() == index["weight_map"].keys()
    assert index["metadata"] == {"total_size": sum(x.nbytes for x in tensors.values())}
    return tensors


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
