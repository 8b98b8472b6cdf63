"""DPO: its loss against TRL's, on a mesh, and through the loop."""

import collections
import dataclasses
import json
import math
import random
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import k3train
from k3train.checks.equivalence import compare, run_steps
from k3train.config.files import load_config
from k3train.core.mesh import device_count
from k3train.data.batch import Batch
from k3train.errors import InputError
from k3train.objectives.preference.dpo import Dpo
from k3train.objectives.preference.pairs import as_pairs
from k3train.storage import as_path
from k3train.sweep.outcomes import HIGHER_IS_BETTER, read_outcome
from k3train.trainer.program import Program
from k3train.trainer.start import as_saved
from k3train.trainer.step import _loss
from tests.toys import config, random_state, segments
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]

BETA, ROWS = 0.3, ([5, 7, 3, 4], [9, 8], [2, 2, 6, 3, 4, 5], [20, 4])


def random_pairs(seed=0):
    """Rows of one to three pairs, and a log-probability for each target. Prompts are not scored."""
    rng, ids = np.random.default_rng(seed), segments(*ROWS, length=24)
    tokens = rng.integers(256, size=(4, 25), dtype=np.int32)
    weights = (
        (ids != 0)
        & (ids == np.roll(ids, -1, 1))
        & ((rng.random(ids.shape) < 0.7) | (ids != np.roll(ids, -2, 1)))
    )
    own, reference = -rng.exponential(2, (2, *ids.shape)).astype(np.float32)
    return as_pairs(Batch(tokens[:, :-1], tokens[:, 1:], ids, weights.astype(np.float32)), reference), own


def our_loss(batch, log_probs):
    """Through the step's own reduction, with a model that only hands back its log-probabilities."""
    objective = Dpo(config(objective="dpo", dpo__beta=BETA))

    def loss(x):
        setup = types.SimpleNamespace(mesh=objective.config.mesh)
        model = types.SimpleNamespace(features=lambda *_: (None, {}), log_probs=lambda *_: x, setup=setup)
        counts = collections.defaultdict(batch.starts.sum)
        return _loss(objective, counts, model, batch)

    return jax.value_and_grad(loss, has_aux=True)(jnp.asarray(log_probs))


def sides(batch):
    """For each chosen side and then each rejected one: its row, and the mask of its scored targets."""
    pairs = [(row, first) for row, sizes in enumerate(ROWS) for first in range(1, len(sizes), 2)]
    found = [
        (row, (batch.segment_ids[row] == first + side) * batch.weights[row])
        for side in (0, 1)
        for row, first in pairs
    ]
    return (np.array(x) for x in zip(*found, strict=True))


def test_the_loss_is_the_mean_over_pairs():
    batch, own = random_pairs()
    rows, masks = sides(batch)
    chosen, rejected = np.split(((own - batch.reference)[rows] * masks).sum(1), 2)
    (loss, stats), _ = our_loss(batch, own)
    assert len(chosen) == 7 and abs(loss - np.log1p(np.exp(-BETA * (chosen - rejected))).mean()) < 1e-6
    assert abs(stats["terms.preference_accuracy"].value - (chosen > rejected).mean()) < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_the_loss_and_its_gradient_equal_trls(seed):
    torch, trl = pytest.importorskip("torch"), pytest.importorskip("trl")
    batch, own = random_pairs(seed)
    (rows, masks), leaf = sides(batch), torch.tensor(own, requires_grad=True)
    zeros, mask = torch.zeros(masks.shape), torch.tensor(np.pad(masks, [(0, 0), (1, 0)])).long()
    outputs = types.SimpleNamespace(
        log_probs=leaf[rows] * torch.tensor(masks), entropy=zeros, mean_logits=zeros, is_top1=zeros.bool()
    )
    chosen, rejected = torch.tensor((batch.reference[rows] * masks).sum(1)).chunk(2)
    inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
    inputs |= {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    trainer = types.SimpleNamespace(
        model=types.SimpleNamespace(training=False),
        accelerator=types.SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x),
        _metrics={"eval": collections.defaultdict(list)},
        **{"beta": BETA, "loss_types": ["sigmoid"], "loss_weights": [1.0], "f_divergence_type": "reverse_kl"},
        **{"precompute_ref_logps": True, "ld_alpha": None, "_total_train_tokens": 0},
        **{"aux_loss_enabled": False, "use_weighting": False},
    )
    want = trl.DPOTrainer._compute_loss(trainer, lambda **_: outputs, inputs, False)
    want.backward()
    (loss, stats), gradient = our_loss(batch, own)
    print(f"Errors: {abs(loss - want.item()):.2g} and {np.abs(gradient - leaf.grad.numpy()).max():.2g}")
    assert abs(loss - want.item()) < 1e-6
    np.testing.assert_allclose(gradient, leaf.grad.numpy(), atol=1e-7)
    for ours, theirs in (("chosen_reward", "chosen"), ("preference_accuracy", "accuracies")):
        assert abs(stats[f"terms.{ours}"].value - trainer._metrics["eval"][f"rewards/{theirs}"][0]) < 1e-5


@pytest.mark.long
def test_a_mesh_matches_one_device():
    """A side crosses from one piece of its row to the next."""
    small = {"objective": "dpo", "model__num_hidden_layers": 2, "train__batch_size": 4, "train__seq_len": 24}
    small |= {"lora__rank": 4, "lora__alpha": 1}
    found = []
    for cfg in (config(**small, mesh__context=2, mesh__data=2, mesh__keep_weights=False), config(**small)):
        program = Program(cfg, jax.devices()[: device_count(cfg.mesh)])
        found.append(run_steps(program, random_state(program), [random_pairs(seed)[0] for seed in range(2)]))
    assert [check for check in compare(*found) if not check.passed] == []
    assert abs(found[0].losses[0] - math.log(2)) > 1e-3


@pytest.fixture(scope="module")
def pairs(corpus, tmp_path_factory):
    """Which reply is better depends on the prompt, whose digits are all odd or all even."""
    folder, pick, records = tmp_path_factory.mktemp("pairs"), random.Random(0), []
    for number in range(600):
        replies = ["even", "odd"][:: -1 if number % 2 else 1]
        prompt = "".join(pick.choices("0123456789"[number % 2 :: 2], k=8))
        records.append({"prompt": prompt, "chosen": replies[0], "rejected": replies[1], "thinking": False})
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    k3train.save(k3train.build(runs.toy(corpus)), folder / "base")
    return folder


def dpo(pairs, lora=None, **train):
    changes = {"train": {"seq_len": 200, "batch_size": 8, "steps": None, "epochs": 2.0} | train}
    changes |= {"optimizer": {"peak_lr": 0.01}, "eval": {"every": 1000, "batches": 20}, "lora": lora or {}}
    toy = runs.toy(pairs / "pairs.jsonl", checkpoint={"every": 0}, **changes)
    return load_config(dataclasses.replace(toy, objective="dpo"))


@pytest.mark.long
@pytest.mark.usefixtures("quick")
def test_it_learns_and_resumes_without_the_reference(pairs, tmp_path):
    result = runs.train(dpo(pairs), tmp_path / "whole", init_from=pairs / "base")
    first = runs.rows(tmp_path / "whole")[0]
    print(f"Step 1: {first['preference_accuracy']}. At the end: {result}")
    assert abs(first["loss"] - math.log(2)) < 1e-4 and first["preference_accuracy"] == 0.5
    outcome = read_outcome(as_path(tmp_path / "whole"), dpo(pairs), metric := "eval_preference_accuracy")
    assert metric in HIGHER_IS_BETTER and outcome.value == result["eval_preference_accuracy"] > 0.9
    position = json.loads((tmp_path / f"whole/checkpoints/{result['step']}/run/run.json").read_text())
    assert 2 * 0.8 * 600 <= position["progress"]["data"]["sources"][0]["rows"] <= 2 * 0.9 * 600

    shutil.copytree(pairs / "base", tmp_path / "base")
    early = runs.train(dpo(pairs, stop_step=1), tmp_path / "resumed", init_from=tmp_path / "base")
    print(f"After one step: {early}")
    assert 0.3 < early["eval_preference_accuracy"] < 0.7
    shutil.rmtree(tmp_path / "base")
    assert as_saved(as_path(tmp_path / "resumed"), None).config["train"]["steps"] is None  # Counted again.
    runs.train(dpo(pairs), tmp_path / "resumed")
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.long
@pytest.mark.usefixtures("quick")
def test_the_base_under_an_adapter_is_the_reference(pairs, tmp_path):
    """With any part in `whole`, even one that the model lacks, the reference is computed beforehand."""
    for name, whole in (("under", ()), ("before", ("tower",))):
        config = dpo(pairs, {"rank": 4, "whole": whole}, stop_step=8)
        runs.train(config, tmp_path / name, init_from=pairs / "base")
    got, want = (np.array(runs.column(tmp_path / name, "chosen_reward")) for name in ("under", "before"))
    assert abs(got[0]) < 1e-6 and np.abs(got).max() > 0.01
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_it_needs_a_reference_and_epochs_that_agree_with_steps(pairs, tmp_path):
    with pytest.raises(InputError, match="needs --init-from"):
        runs.train(dpo(pairs), tmp_path)
    with pytest.raises(InputError, match=r"they come to 1\d\d steps, and train.steps is 7"):
        runs.train(dpo(pairs, steps=7), tmp_path, init_from=pairs / "base")
