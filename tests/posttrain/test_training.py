"""RL and distillation through the real loop. Whatever the toy model babbles is taken as an answer."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import k3train
from k3train.chat import xtml
from k3train.checkpoint.export.write import export
from k3train.checkpoint.metadata import read_metadata
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.errors import Diverged, InputError, K3Error
from k3train.inference.engine import Engine
from k3train.objectives.rl import iterator
from k3train.objectives.rl.responses import Responses
from k3train.trainer.parking import Parked
from tests.trainer import runs
from tests.trainer.runs import column, rows, train

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick", "babble")

# Longer prompts leave less room, so that groups finish at different times.
ENVIRONMENT = """
def problems(split):
    return [{"prompt": split[1] * n} for n in range(1, 17)]

def verify(problem, replies):
    return sum(map(int, replies[-1]["content"].split())) % 7 / 6
"""
# Babble mostly runs to the end of its row, so the budget bites only at the last step.
BUDGET = {"rl__budget_start": 1.2, "rl__budget": 0.99, "rl__anneal_steps": 4}


@pytest.fixture(scope="module")
def babble():
    def parse_reply(tokenizer, ids, thinking):
        return {"role": "assistant", "content": " ".join(map(str, ids)), "tool_calls": []}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xtml, "parse_reply", parse_reply)
        yield


@pytest.fixture(scope="module")
def rl(corpus, tmp_path_factory):
    """A function from overrides to a config."""
    (path := tmp_path_factory.mktemp("environment") / "babble.py").write_text(ENVIRONMENT)
    base = runs.toy(corpus, train={"steps": 4, "batch_size": 8, "seq_len": 96}, checkpoint={"every": 2})
    keys = {"objective": "rl", "data__path": None, "optimizer__balancing": "none", "optimizer__peak_lr": 0.01}
    keys |= {"rl__environment": str(path), "rl__group_size": 4, "rl__finish_fraction": 0.5, "rl__rows": 16}

    def config(**overrides):
        given = keys | {"rl__cache_block": 16, "rl__workers": 1} | overrides
        return load_config(base, {k.replace("__", "."): json.dumps(x).strip('"') for k, x in given.items()})

    config.environment = str(path)
    return config


@pytest.fixture(scope="module")
def whole(rl, unbroken, quick, babble, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("rl")
    train(rl(**BUDGET, eval__every=4), workdir, init_from=unbroken)
    return workdir


def log_probs(model, batch):
    """By the public forward pass."""
    logits = model(batch.inputs, segment_ids=batch.segment_ids)
    return jax.numpy.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], -1)[..., 0]


def test_a_run_reports_its_rollouts(whole, tmp_path):
    assert main(["report", str(whole), "--out", str(tmp_path / "report.html")]) == 0
    assert "Tokens in a response" in (tmp_path / "report.html").read_text()
    found = rows(whole)
    assert all(0 < row["reward"] < 1 and 10 < row["response_length"] < 32 for row in found)
    assert all(row["paused_rollouts"] and row["grad_norm"] > 0.01 for row in found)
    assert found[0]["prefix_hits"] > 0.7  # Three of a group's four find their prompt.
    assert found[0]["log_ratio"] < 1e-5 < 1e-3 < max(row["log_ratio"] for row in found)
    assert any(row["over_budget"] for row in found) and 0 < found[-1]["eval_reward"] < 1


def test_a_resumed_run_equals_an_unbroken_one_with_its_paused_rollouts(rl, unbroken, whole, tmp_path):
    for stop in (1, 3, None):
        train(rl(**BUDGET, train__stop_step=stop), tmp_path, init_from=unbroken)
    groups = read_metadata(tmp_path / "checkpoints/3").progress["data"]["groups"]
    assert any(
        x["status"] == "running" and x["contexts"][0]["log_probs"][-1] for _, own in groups for x in own
    )
    runs.assert_same_run(tmp_path, whole)
    longer = {"train__steps": 5, "train__allow_change": True, "rl__group_size": 2}
    with pytest.raises(InputError, match="rl.group_size: 4 -> 2"):
        train(rl(**longer), tmp_path)
    assert train(rl(**longer, data__allow_change=True), tmp_path)["step"] == 5


def test_the_optimisers_state_waits_on_disk_while_the_host_pool_has_its_room(
    rl, unbroken, whole, tmp_path, monkeypatch
):
    def load(engine, model, lent_bytes, load=Engine.load):
        load(engine, model, lent_bytes)
        seen.append(engine.scheduler.layout.host_pages)

    seen = []
    monkeypatch.setattr(Engine, "load", load)
    train(rl(**BUDGET, rl__optimizer_folder=str(tmp_path / "disk")), tmp_path / "run", init_from=unbroken)
    runs.assert_same_run(tmp_path / "run", whole)
    assert any(seen) and not list((tmp_path / "disk").iterdir())


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_parked_shards_are_freed_and_come_back_to_the_bit(tmp_path, kind):
    mesh, whole = jax.make_mesh((2, 2), ("a", "b")), np.arange(24).reshape(4, 6).astype(jax.numpy.bfloat16)
    where = [jax.NamedSharding(mesh, spec, memory_kind=kind) for spec in (jax.P("b", None), jax.P())]
    parked = Parked(arrays := jax.device_put([whole, np.int32(7)], where), str(tmp_path))
    parked.free()
    assert all(x.is_deleted() for x in arrays) and parked.host_bytes == 24 + 4
    back = parked.restored()
    assert (
        [x.sharding for x in back] == where
        and (np.asarray(back[0]) == whole).all()
        and int(np.asarray(back[1])) == 7
    )
    (parked := Parked(back, str(tmp_path)))._file.truncate(9)
    with pytest.raises(K3Error, match="other bytes"):
        parked.restored()
    (tmp_path / "file").touch()
    with pytest.raises(K3Error, match="cannot be written"):
        Parked(back, str(tmp_path / "file"))


def test_the_update_has_the_rollouts_log_probabilities_and_the_formula_s_gradient(
    rl, unbroken, batches, tmp_path
):
    train(rl(train__stop_step=2, checkpoint__every=1), tmp_path, init_from=unbroken)
    (model, batch), (later, stale) = batches
    assert np.abs(np.asarray(log_probs(model, batch)) - batch.old_log_probs)[batch.weights > 0].max() < 1e-3
    assert abs(batch.signal.max(1) + batch.signal.min(1)).max() > 0.1
    np.testing.assert_allclose((batch.signal.max(1) + batch.signal.min(1)).reshape(2, 4).sum(1), 0, atol=1e-6)

    def objective(model):
        ratio = jax.numpy.exp(log_probs(model, stale) - stale.old_log_probs)
        each = ratio.clip(0.5, 2) * stale.signal - 0.01 * jax.numpy.log(ratio) ** 2
        return -(each * stale.weights).sum() / stale.weights.sum()

    loss, gradient = jax.jit(jax.value_and_grad(objective))(later)
    norm = np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(gradient)))
    assert (rows(tmp_path)[1]["policy_loss"], rows(tmp_path)[1]["grad_norm"]) == pytest.approx(
        (float(loss), norm), rel=1e-3
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh",
    [
        {"mesh__expert": 2, "mesh__context": 2},
        {"mesh__data": 4, "train__microbatches": 2, "mesh__keep_weights": False},
    ],
    ids=str,
)
def test_four_devices_match_one(rl, unbroken, whole, tmp_path, mesh):
    train(rl(**BUDGET, **mesh), tmp_path, 4, init_from=unbroken)
    for name in ("batch_hash", "reward", "response_length", "paused_rollouts"):
        assert column(tmp_path, name) == column(whole, name)
    for name in ("loss", "policy_loss", "grad_norm"):
        np.testing.assert_allclose(column(tmp_path, name), column(whole, name), atol=1e-4)
    start, got, want = runs.arrays(unbroken, 12), runs.arrays(tmp_path, 4), runs.arrays(whole, 4)
    for path in (path for path in want if path.startswith(("stack.", "lm_head", "embed"))):
        assert np.linalg.norm(got[path] - want[path]) <= 0.02 * np.linalg.norm(want[path] - start[path]), path


@pytest.mark.long
def test_with_qat_rollouts_use_the_quantised_model(rl, unbroken, batches, tmp_path, monkeypatch):
    monkeypatch.setattr(runs.run, "Program", runs.Program)
    train(rl(qat__start_step=0, train__stop_step=1), tmp_path, init_from=unbroken)
    ((model, batch),) = batches
    model.setup = dataclasses.replace(model.setup, qat=None)
    unquantised = np.abs(log_probs(model, batch) - batch.old_log_probs)[batch.weights > 0].mean()
    assert rows(tmp_path)[0]["log_ratio"] < min(1e-2, unquantised / 10)


@pytest.mark.long
@pytest.mark.parametrize("keep_on_host", [True, False])
def test_distillation_rewards_the_log_ratio_to_each_prompt_s_own_teacher(
    rl, unbroken, batches, tmp_path, keep_on_host
):
    paths = [str(unbroken / f"checkpoints/{step}") for step in (8, 12)]
    keys = {"objective": "distill", "rl__environment": None, "rl__group_size": 1, "rl__finish_fraction": 1}
    keys |= {"distill__teachers": [{"path": path, "environment": rl.environment} for path in paths]}
    keys |= {"distill__keep_on_host": keep_on_host, "distill__reward_limit": 0.05, "eval__every": 4}
    train(rl(**keys), tmp_path, init_from=unbroken / "checkpoints/1")
    for (student, batch), row in list(zip(batches, rows(tmp_path), strict=True))[::3]:
        teachers = [log_probs(k3train.load(path), batch) for path in paths]
        ratio = np.where(np.arange(8)[:, None] % 2, teachers[1], teachers[0]) - log_probs(student, batch)
        ratio = np.asarray(ratio)[batch.weights > 0]
        assert isinstance(batch, Responses) and 0.1 < np.mean(np.abs(ratio) > 0.05) < 0.9
        assert row["teacher_kl"] == pytest.approx(-ratio.mean(), abs=1e-5)
        assert row["policy_loss"] == pytest.approx(-ratio.clip(-0.05, 0.05).mean(), abs=1e-5)
    assert len(rows(tmp_path)[-1]["eval_sources"]) == 2


def test_a_judge_ranks_the_responses(rl, unbroken, batches, tmp_path):
    judge = (
        "def judge(problem, a, b): return int(a[-1]['content'].split()[0]) > int(b[-1]['content'].split()[0])"
    )
    (tmp_path / "judged.py").write_text(ENVIRONMENT.partition("def verify")[0] + judge)
    config = rl(rl__environment=str(tmp_path / "judged.py"), train__stop_step=1)
    train(config, tmp_path / "run", init_from=unbroken)
    ((_, batch),), first = batches, np.arange(8)
    start = batch.weights.argmax(1)
    ranks = batch.targets[first, start].reshape(2, 4).argsort().argsort()
    np.testing.assert_allclose(batch.signal[first, start].reshape(2, 4), ranks / 3 - 0.5, atol=1e-6)
    assert rows(tmp_path / "run")[0]["reward"] is None


@pytest.mark.parametrize("function", ["verify(problem, replies)", "judge(problem, a, b)"])
def test_a_verifier_or_judge_that_always_fails_stops_the_run(rl, tmp_path, function):
    (tmp_path / "broken.py").write_text(f"{ENVIRONMENT}def {function}: [][9]")
    with pytest.raises(K3Error, match=f"calls of {function.partition('(')[0]} failed.*line 7: IndexError"):
        train(rl(rl__environment=str(tmp_path / "broken.py"), rl__verbosity="None"), tmp_path / "run")


def test_equal_rewards_leave_the_weights_alone(rl, unbroken, tmp_path, caplog):
    (tmp_path / "flat.py").write_text(f"{ENVIRONMENT}def verify(problem, replies): return 0.1")
    train(rl(rl__environment=str(tmp_path / "flat.py")), tmp_path / "run", init_from=unbroken)
    start, end = runs.arrays(unbroken, 12), runs.arrays(tmp_path / "run", 4)
    assert all(
        np.array_equal(start[path], end[path]) for path in start if path.startswith(("stack.", "lm_head"))
    )
    assert column(tmp_path / "run", "with_advantage") == [0] * 4 and "equal rewards" in caplog.text


def test_weights_that_cannot_be_sampled_from_are_rolled_back(rl, unbroken, tmp_path):
    config = rl(optimizer__peak_lr=1e30, recovery__patience=1, recovery__max_rollbacks=1)
    with pytest.raises(Diverged):
        train(config, tmp_path, init_from=unbroken)
    assert ("rollback", 2) in runs.events(tmp_path)


def test_a_rollback_goes_on_with_other_prompts(rl, unbroken, tmp_path, monkeypatch):
    make = iterator.RolloutIterator.take

    def poisoned(self, step, model):
        batch, figures = make(self, step, model)
        return batch._replace(signal=batch.signal * (np.nan if self.next_batch == 4 else 1)), figures

    monkeypatch.setattr(iterator.RolloutIterator, "take", poisoned)
    train(rl(recovery__patience=1), tmp_path, init_from=unbroken)
    assert ("rollback", 4) in runs.events(tmp_path) and column(tmp_path, "skipped_steps") == [0] * 4
    assert read_metadata(tmp_path / "checkpoints/4").progress["data"]["next_batch"] == 6


def test_refusals(rl, unbroken, tmp_path):
    teacher = {"path": str(tmp_path / "absent"), "environment": "sums"}
    for keys, message in [
        ({"rl__group_size": 3}, "must divide train.batch_size"),
        ({"rl__group_size": 1}, "no advantage"),
        ({"rl__environment": None}, "rl.environment: must be set"),
        ({"data__path": "x"}, "data.path: has no effect"),
        ({"rl__budget": 2}, "rl.reference: a budget or a judge needs"),
        ({"train__seq_len": 64}, "leave no room in train.seq_len"),
        (
            {"objective": "distill", "rl__environment": None, "distill__teachers": [teacher]},
            r"teachers\[0\].path",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            train(rl(**keys), tmp_path / "run")
    with pytest.raises(InputError, match="objective: pretrain -> rl"):
        train(rl(), unbroken)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_rollout_command_gives_the_run_s_own_held_out_figures(rl, whole, capsys):
    flags = [
        "--environment",
        rl.environment,
        "--seq-len",
        "96",
        "--teacher",
        str(whole),
        "--timeout",
        "30.5",
        "--show",
        "2",
        "--json",
    ]
    assert main(["rollout", str(whole), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["reward"] == rows(whole)[-1]["eval_reward"] and len(found["shown"]) == 2
    assert abs(found["teacher_kl"]) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("objective", ["rl", "distill"])
def test_an_adapter_on_packed_experts_samples_as_it_trains(rl, unbroken, tmp_path, objective):
    export(unbroken, packed := tmp_path / "packed", "mxfp4")
    export(unbroken / "checkpoints/1", teacher := tmp_path / "teacher", "mxfp4")
    keys = {"lora__rank": 4, "rl__finish_fraction": 1.0, "train__steps": 3, "objective": objective}
    if objective == "distill":
        teachers = [{"path": str(teacher), "environment": rl.environment}]
        keys |= {"rl__environment": None, "distill__teachers": teachers}
    train(rl(**keys), tmp_path / "run", init_from=packed)
    assert all(row["log_ratio"] < 1e-4 and row["grad_norm"] > 0 for row in rows(tmp_path / "run"))
    saved = runs.arrays(tmp_path / "run", 3)
    assert saved["stack.kda.q_proj_lora_b"].any() and "stack.kda.q_proj" not in saved
