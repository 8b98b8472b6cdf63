"""The training step with images: on every mesh, and through the loop and the commands."""

import dataclasses
import functools
import json

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import k3train
from k3train.checks.equivalence import STEPS, compare, run_steps
from k3train.cli.main import main
from k3train.config.files import load_config, to_yaml
from k3train.core.mesh import device_count
from k3train.core.params import fill
from k3train.data.images.prompts import with_images
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.tokenizers.base import ByteTokenizer
from k3train.trainer.program import Program
from k3train.trainer.step import train_step
from tests.toys import config, random_state, random_weights
from tests.trainer import runs
from tests.trainer.commands import assert_exit
from tests.vectors import error
from tests.vision.toys import PLACEHOLDER, encoded, image_batch, image_corpus, noise, seeing

pytest_plugins = ["tests.trainer.fixtures"]

# Rows of 64, so that the items at 26, 30 and 8 lie in two pieces of `context`. The first rows have most.
ROWS = [[(2, 1, 4, 6), (26, 1, 6, 8), (44, 3, 4, 4)], [(8, 2, 12, 14)], [], [(30, 4, 2, 6)]]
ROWS += [[], [], [(0, 1, 2, 2), (1, 1, 2, 2)], []]
SMALL = {"model__num_hidden_layers": 1, "compute__remat": "none"}


@functools.lru_cache(2)
def program(**overrides):
    cfg = seeing(**overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


def batches(rows=ROWS):
    return [
        image_batch(seeing().model.vision, rows[::order], 64, seed)
        for seed, order in enumerate([1, -1] * STEPS)
    ][:STEPS]


def softened(weights):
    """With full-sized AttnRes queries, moving each weight by one unit in the last place moves the gradients
    by 1e-4, which is their whole bound. With these it moves them by 2e-5."""
    return {path: x * 0.3 if path.endswith("res_proj") else x for path, x in weights.items()}


@functools.cache
def trajectory(**overrides):
    state = random_state(program(**overrides))
    return run_steps(program(**overrides), state._replace(params=softened(state.params)), batches())


def assert_matches_one_device(model, mesh):
    got, want = trajectory(**model, **mesh), trajectory(**model)
    assert [check for check in compare(got, want) if not check.passed] == []
    assert all(x.any() for path, x in want.first_gradients.items() if path.startswith("vision."))
    quads = sum(frames * height * width // 4 for row in ROWS for _, frames, height, width in row)
    assert got.reports[0]["vision.quads"] == want.reports[0]["vision.quads"] == quads


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh",
    [
        {"mesh__stage": 2, "mesh__data": 2, "mesh__expert": 2, "mesh__context": 2, "train__microbatches": 2},
        {"mesh__replica": 2, "mesh__context": 4, "mesh__keep_weights": False, "train__microbatches": 2},
    ],
    ids=str,
)
def test_every_axis_matches_one_device(mesh):
    assert_matches_one_device({"model__mtp_layers": 1}, mesh)


@pytest.mark.long
def test_an_attention_kernel_serves_the_tower_on_a_mesh():
    assert_matches_one_device(SMALL, {"mesh__context": 2, "compute__attention": "pallas_interpret"})


@pytest.mark.long
def test_an_image_in_two_pieces_of_a_row_matches_one_device():
    assert_matches_one_device(SMALL, {"mesh__data": 2, "mesh__context": 2})


def test_a_step_with_no_image_leaves_the_tower_alone():
    found = run_steps(program(**SMALL), random_state(program(**SMALL)), batches([[]] * 8)[:1])
    assert found.reports[0]["vision.passes"] == 0
    for path, change in found.changes.items():
        assert change.any() != path.startswith("vision."), path


@pytest.mark.long
def test_the_step_takes_the_loss_of_the_public_call():
    """That call is checked against the released code, and takes the patches in the released order."""
    batch, model = batches()[0], Model(program(**SMALL).config.model)
    patches, grids = [], []
    for row, items in enumerate(ROWS):
        for start, t, h, w in items:
            own = batch.pixels[row, start : start + h * w // 4].reshape(h // 2, w // 2, 4, 2, 2, 3, 2, 2)
            patches.append(np.einsum("yxtabcij->tyaxbcij", own[:, :, :t]).reshape(-1, 3, 2, 2) / 127.5 - 1)
            grids.append((t, h, w))
    logits = fill(model, softened(random_weights(model)))(
        batch.inputs, segment_ids=batch.segment_ids, pixel_values=np.concatenate(patches), grid_thws=grids
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    assert not batch.weights[batch.targets == PLACEHOLDER].any()
    assert error(trajectory(**SMALL).losses[0], np.average(losses, weights=batch.weights)) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(platform):
    """A ragged exchange would cost a GPU's step all of its overlap."""
    cfg = seeing(**SMALL, mesh__data=2, mesh__context=2, compute__dtype="bfloat16")
    own = Program(cfg, jax.devices()[:4])
    model = Model(cfg.model, dataclasses.replace(own.setup, platform=platform), own.mesh)
    own.train_step = jax.jit(functools.partial(train_step, own.objective, model))
    text = own.trace().lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.all_to_all" in text and "ragged_all_to_all" not in text


def test_generate_names_the_flag_that_cannot_be_served(tmp_path, capsys):
    frames = [Image.fromarray(noise(4, 4, seed)) for seed in range(2)]
    (clip := tmp_path / "clip.gif").write_bytes(
        encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])
    )
    still = seeing(model__vision__init_pos_emb_time=1).model.vision
    with pytest.raises(InputError, match="--video: this model takes no videos"):
        with_images(["see"], {"videos": [str(clip)]}, ByteTokenizer(), still)
    assert main(["generate", str(tmp_path), "--prompt", "see", "--image", str(clip), "--chat"]) == 2
    assert "--chat takes no --image" in capsys.readouterr().err


def test_a_text_model_has_no_trace_of_the_tower():
    traced = Program(config(**SMALL), jax.devices()[:1]).trace()
    state, batch, _ = traced.args_info[0]
    assert batch._fields == ("inputs", "targets", "segment_ids", "weights")
    assert not [name for name in (*state.params, *traced.out_info[1]) if "vision" in name]
    assert "u8[" not in str(traced.jaxpr)


@pytest.mark.long
def test_a_quantised_run_resumes_on_two_hosts_and_its_model_is_used(tmp_path, commands, capsys):
    def command(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    command("prepare", image_corpus(tmp_path), "--out", tmp_path / "store")
    sources = [{"path": str(tmp_path / "store")}, {"path": str(runs.write_corpus(tmp_path / "words.jsonl"))}]
    changes = {"train__steps": 4, "train__batch_size": 4, "qat__start_step": 0, "eval__every": 0}
    changes |= {"model__first_k_dense_replace": 0}
    cfg = seeing(**SMALL | changes, data__sources=json.dumps(sources), data__held_out=0.2)
    (tmp_path / "run.yaml").write_text(to_yaml(cfg))
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    runs.train(cfg, whole)
    runs.train(load_config(cfg, {"train.stop_step": "2"}), broken)
    assert_exit(commands.train(tmp_path / "run.yaml", broken, processes=2), 0)
    assert runs.column(broken, "batch_hash") == runs.column(whole, "batch_hash")
    assert runs.column(broken, "image_patches") == runs.column(whole, "image_patches")
    assert min(runs.column(whole, "image_patches")) > 0
    np.testing.assert_allclose(runs.column(broken, "loss"), runs.column(whole, "loss"), atol=1e-3)

    command("export", whole, "--out", tmp_path / "export", "--format", "mxfp4", "--no-parity")
    data = "--data", tmp_path / "captions.jsonl", "--seq-len", 64, "--batch-size", 16, "--mesh", "context=2"
    losses = [
        command("eval", *more, *data)["loss"]
        for more in ([whole], [tmp_path / "export"], [whole, "--shuffle-images"])
    ]
    assert losses[1] == pytest.approx(losses[0], abs=0.01) and losses[2] != losses[0]

    (tmp_path / "new.jpg").write_bytes(encoded(noise(9, 14), "JPEG"))
    (sample,) = command(
        "generate", whole, "--image", tmp_path / "new.jpg", "--prompt", "see", "--max-tokens", 1
    )["samples"]
    prompts, images = with_images(
        ["see"], {"images": [str(tmp_path / "new.jpg")]}, ByteTokenizer(), cfg.model.vision
    )
    assert sample["ids"] == [k3train.load(whole)(prompts, **images)[0, -1, :272].argmax()]


@pytest.mark.long
def test_the_preset_names_digits_by_looking_at_them(tmp_path, capsys):
    assert k3train.train("vision", tmp_path, devices=jax.devices()[:2])["eval_accuracy"] >= 0.9
    assert main(["eval", str(tmp_path), "--held-out", "--shuffle-images", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] < 0.16


@pytest.mark.long
def test_a_frozen_tower_stays_while_its_projector_learns():
    found = trajectory(train__freeze=("tower",))
    moved = {path for path, x in found.changes.items() if x.any()}
    assert {path.split(".")[1] for path in moved if path.startswith("vision.")} == {"projector"}
    assert "lm_head" in moved and not any("tower" in path for path in found.first_gradients)
