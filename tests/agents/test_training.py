"""RL on worlds, through the real loop and workers. The toy model's babble is read as calls and answers."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

from k3train.chat import xtml
from k3train.checkpoint.metadata import read_metadata
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.errors import InputError, K3Error
from k3train.objectives.rl import calls, sampler
from k3train.tokenizers.base import ByteTokenizer
from tests.agents.e2b_server import standing_in
from tests.agents.needs import sandboxed
from tests.agents.playing import reply
from tests.trainer import runs
from tests.trainer.runs import rows, train

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = [pytest.mark.usefixtures("quick", "babble"), sandboxed]

# Its score fails unless the sandbox and the state have had the same calls, each once.
WORLD = """
import io
from PIL import Image
from k3train.agents import Picture, World, tool

class WORLD(World):
    def setup(self):
        self.state["seen"] = []

    @tool
    def f(self, n: int):
        self.state["seen"].append(n)
        return self.sandbox.run(f"echo {n} >> log; wc -l < log").output

    def numbers(self):
        found = list(map(int, self.sandbox.run("cat log 2>/dev/null; echo 9 >> log").output.split()))
        assert found == self.state["seen"]
        return sum(found) + int(self.answer)

    def score(self, answer):
        return self.numbers() % 7 / 6

def problems(split):
    return [{"prompt": split[1] * n} for n in range(1, 9)]

MAX_TURNS = 4
"""
SEEING = """
def f(self, n: int):
    Image.effect_mandelbrot((28, 56), (-2, -1, n / 99, 1), 9).save(file := io.BytesIO(), "PNG")
    return ["See:", Picture(file.getvalue())]
WORLD.f = tool(f)
"""
TOWER = {"vt_hidden_size": 8, "vt_num_hidden_layers": 1, "vt_num_attention_heads": 1, "qkv_hidden_size": 8}
TOWER |= {"vt_intermediate_size": 8, "init_pos_emb_height": 2, "init_pos_emb_width": 2, "max_patches": 16}
TOWER |= {"init_pos_emb_time": 1, "media_placeholder_token_id": 268}


@pytest.fixture(scope="module")
def babble():
    def parse_reply(tokenizer, ids, thinking):
        return reply(str(sum(ids)) if sum(ids) % 3 == 0 else ("f", {"n": sum(ids) % 99}))

    def params(*given, made=sampler.SamplingParams, **more):
        return made(*given[:4], range(0, 272, 4), **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xtml, "parse_reply", parse_reply)
        patch.setattr(sampler, "SamplingParams", params)
        yield


@pytest.fixture(scope="module")
def rl(corpus, tmp_path_factory):
    """A function from more of the world's code, and overrides, to a config."""
    folder = tmp_path_factory.mktemp("worlds")
    (folder / "cut.yaml").write_text("modules: [{truncate: {characters: 1}}]")
    (folder / "told.yaml").write_text("modules: [{system: {text: Hi}}, {drop_results: {characters: 1}}]")
    base = runs.toy(corpus, train={"steps": 3, "batch_size": 4, "seq_len": 1536}, checkpoint={"every": 1})
    keys = {"objective": "rl", "data__path": None, "optimizer__balancing": "none", "optimizer__peak_lr": 0.01}
    keys |= {"rl__group_size": 4, "rl__finish_fraction": 0.34, "rl__rows": 8, "checkpoint__keep": 3}
    keys |= {"rl__harness": [str(folder / name) for name in ("cut.yaml", "told.yaml")], "rl__tool_steps": 2}

    def config(more="", **overrides):
        (path := folder / f"world{len(more)}.py").write_text(WORLD + more)
        given = keys | {"rl__environment": str(path)} | overrides
        return load_config(base, {k.replace("__", "."): json.dumps(x).strip('"') for k, x in given.items()})

    return config


@pytest.fixture(scope="module")
def whole(rl, unbroken, quick, babble, tmp_path_factory):
    train(rl(), workdir := tmp_path_factory.mktemp("rl"), init_from=unbroken)
    return workdir


def test_each_context_has_the_log_probabilities_that_it_has_alone(rl, unbroken, batches, tmp_path):
    train(rl(train__stop_step=1, rl__finish_fraction=1), tmp_path, init_from=unbroken)
    [(model, batch)], texts = batches, []
    assert batch.segment_ids.max() > 1 and rows(tmp_path)[0]["log_ratio"] < 1e-5
    for row, segments in enumerate(batch.segment_ids):
        for own in (np.flatnonzero(segments == number) for number in range(1, segments.max() + 1)):
            alone = np.pad(batch.inputs[row, own], (0, 1536 - len(own)))
            found = np.asarray(jax.nn.log_softmax(model(alone[None])))[0]
            found = found[np.arange(len(own)), batch.targets[row, own]]
            sampled = batch.weights[row, own] > 0
            np.testing.assert_allclose(found[sampled], batch.old_log_probs[row, own][sampled], atol=1e-4)
            assert sampled.any() and len(set(batch.signal[row][batch.weights[row] > 0])) == 1
            texts.append(ByteTokenizer().decode(batch.inputs[row, own]))
    assert len({">Hi<" in text for text in texts}) == 1  # A group has one harness.


def killed(workdir, step):
    """As a kill leaves it that came just before the next checkpoint was whole."""
    for later in runs.saved(workdir)[step:]:
        shutil.rmtree(workdir / f"checkpoints/{later}")
    groups = read_metadata(workdir / f"checkpoints/{step}").progress["data"]["groups"]
    paused = [x for _, own in groups for x in own if x["status"] == "running"]
    assert any(x["episode"]["sandbox"] and x["episode"]["world"]["seen"] for x in paused)


def test_a_killed_run_resumes_with_its_paused_episodes(rl, whole, tmp_path):
    killed(workdir := shutil.copytree(whole, tmp_path / "run"), 1)
    with pytest.raises(InputError, match="not those of the checkpoint"):
        train(rl(rl__harness=["plain"]), workdir)
    train(rl(), workdir)
    runs.assert_same_run(workdir, whole)
    assert not any(row["failed_rollouts"] for row in rows(whole)) and any(runs.column(whole, "reward"))


@pytest.mark.long
def test_a_servers_sandboxes_go_back_to_the_checkpoint_and_none_is_left(
    rl, unbroken, whole, tmp_path, monkeypatch
):
    with standing_in(monkeypatch) as server:
        train(rl(rl__sandbox="e2b", train__stop_step=2), tmp_path, init_from=unbroken)
        killed(tmp_path, 1)
        train(rl(rl__sandbox="e2b"), tmp_path)
        assert server.snapshots and not (server.running or server.paused)
    runs.assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("sandbox", ["bubblewrap", pytest.param("e2b", marks=pytest.mark.long)])
def test_a_judge_works_on_forks(rl, unbroken, tmp_path, monkeypatch, sandbox):
    config = rl("def judge(problem, a, b): return a.numbers() > b.numbers()", rl__sandbox=sandbox)
    with standing_in(monkeypatch) as server:
        train(config, tmp_path, init_from=unbroken, overrides={"rl.verbosity": None, "train.stop_step": 1})
        assert not (server.running or server.paused)
    [row] = rows(tmp_path)
    assert row["unanswered"] < 0.5 and (row["failed_judgements"], row["failed_rollouts"]) == (0, 0)


def test_with_no_sandbox_the_run_stops(rl, unbroken, tmp_path, monkeypatch):
    monkeypatch.delenv("K3TRAIN_E2B_TEMPLATE", raising=False)
    with pytest.raises(K3Error, match="needs a template"):
        train(rl(rl__sandbox="e2b"), tmp_path, init_from=unbroken)
    assert not runs.saved(tmp_path)


def test_images_come_back_and_train_the_tower(rl, batches, tmp_path):
    tower = {f"model__vision__{name}": x for name, x in TOWER.items()}
    train(rl(SEEING, **tower, rl__images=True, rl__finish_fraction=1, train__stop_step=2), tmp_path)
    (first, batch), (second, _) = batches
    assert (batch.inputs[batch.grids[..., 0] > 0] == 268).all() and batch.grids[..., 0].sum() >= 4
    assert max(row["log_ratio"] for row in rows(tmp_path)) < 1e-5
    leaves = (jax.tree.leaves(model.vision) for model in (first, second))
    assert all((x != y).any() for x, y in zip(*leaves, strict=True))


def test_one_broken_tool_stops_the_run_though_the_other_replies_work(rl, unbroken, tmp_path):
    config = rl("def f(self, n: int): [][n]\nWORLD.f = tool(f)", train__steps=40, rl__finish_fraction=1)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(K3Error, match="of the tool f failed.*IndexError"),
    ):
        patch.setattr(calls, "_BROKEN_AFTER", 5)
        train(config, tmp_path, init_from=unbroken)


def test_refusals(rl, unbroken, tmp_path):
    run = functools.partial(train, workdir=tmp_path, init_from=unbroken)
    for config, message in [
        (rl(rl__harness=["absent"]), "The harness absent is neither"),
        (rl(rl__images=True), "no vision tower"),
        (rl(SEEING), "shows images.*rl.images=true"),
        (rl("def problems(split): return [{'prompt': split * 400}]"), "leave no room in a row of 1,536"),
    ]:
        with pytest.raises(K3Error, match=message):
            run(config)


@pytest.mark.long
def test_the_rollout_command_plays_a_world(rl, whole, capsys):
    config = rl()
    words = ["--environment", config.rl.environment, "--harness", config.rl.harness[0], "--seq-len", "1536"]
    assert main(["rollout", str(whole), *words, "--batch-size", "8", "--show", "1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["responses"], found["failed_rollouts"]) == (8, 0) and 0 < found["reward"] < 1
