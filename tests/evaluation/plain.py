"""A toy model, and the figures that its logits give by hand."""

import functools
import json

import jax
import numpy as np

from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh, device_count
from k3train.core.params import fill, shardings
from k3train.execution.model import Model
from k3train.model.setup import Setup
from k3train.tokenizers.base import ByteTokenizer
from tests import toys

TOKENIZER = ByteTokenizer()
EOS = TOKENIZER.eos_id
_LONGEST = 96


@functools.cache
def toy_model(**sizes):
    """KDA and MLA, each with experts. Its vocabulary is larger than the tokenizer's."""
    changes = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "attn_res_block_size": 1}
    changes |= {"hidden_size": 16, "num_experts": 4, "vocab_size": 320}
    cfg = toys.config(**{f"model__{name}": x for name, x in changes.items()}).model
    if not sizes:
        return fill(Model(cfg), jax.device_put(toys.random_weights(Model(cfg))))
    layout = MeshConfig(**{"data": 1} | sizes)
    model = Model(cfg, Setup(mesh=layout), build_mesh(layout, jax.devices()[: device_count(layout)]))
    return fill(model, jax.device_put(toys.random_weights(model), shardings(model, model.mesh)))


def log_probs(ids):
    """`[len(ids), vocabulary]`, for what follows each token."""
    padded = np.pad(ids, (0, _LONGEST - len(ids)))[None]
    logits = np.asarray(toy_model()(padded), np.float64)[0, : len(ids)]
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def chosen(ids):
    """The log-probability of each token but the first."""
    return log_probs(ids[:-1])[np.arange(len(ids) - 1), ids[1:]]


def greedy(ids, count):
    made = []
    while len(made) < count and (new := log_probs([*ids, *made])[-1, : TOKENIZER.vocab_size].argmax()) != EOS:
        made.append(int(new))
    return made


def scored_tokens(texts, seq_len):
    """For each token that counts: its row, the size of its context, its loss and its bytes."""
    found, place = [], 0
    for text in texts:
        ids, start = [*text.encode(), EOS], 0
        while start < len(ids) - 1:
            row, column = divmod(place + start, seq_len)
            piece = ids[start : start + seq_len - column + 1]
            found += [(row, i + 1, -x, piece[i + 1] != EOS) for i, x in enumerate(chosen(piece))]
            start += len(piece) - 1
        place += len(ids)
    return np.array(found).T


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
