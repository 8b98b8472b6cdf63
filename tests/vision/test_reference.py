"""Against Moonshot's released code, on a tower and a text model with random weights."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import k3train
from k3train.checkpoint.export.write import export
from k3train.checkpoint.hf.config import read_model_config
from k3train.config.execution import ComputeConfig
from k3train.errors import InputError
from k3train.execution.images import at_positions, merged
from k3train.model.setup import Setup
from k3train.model.vision import EPS
from k3train.ops.elementwise import rms_norm
from k3train.planning.counts import active_params, flops_per_patch, total_params, vision_params
from tests.checkpoint.sources import stored
from tests.toys import config
from tests.vectors import REFERENCE, error, vectors

SOURCE = REFERENCE / "tiny-vision"
WANT = vectors(file="tiny-vision/expected.safetensors")
IDS, PIXELS, GRIDS, PLACEHOLDER = WANT["expanded_input_ids"], WANT["pixel_values"], WANT["grid_thws"], 126


@pytest.fixture(scope="module")
def model():
    return k3train.load(SOURCE)


def quads():
    """For each quad in our order: its patches' numbers in the release's, its grid, its frame and its item."""
    first = 0
    for item, (t, h, w) in enumerate(GRIDS.tolist(), 1):
        for token, (y, x) in enumerate(np.ndindex(h // 2, w // 2)):
            for frame in range(t):
                corner = first + (frame * h + 2 * y) * w + 2 * x
                yield corner + np.array([0, 1, w, w + 1]), (t, h, w, token), frame, item
        first += t * h * w


def test_every_stage_of_the_tower(model):
    order, grids, frames, items = map(np.array, zip(*quads(), strict=True))
    number = np.arange(1, 15)[None]

    @jax.jit
    def stages(vision):
        tower = vision.tower
        x = tower.embed(PIXELS[order].reshape(len(order), -1), grids, frames, model.setup)
        found = {"patch_embed_out": x}
        for i in range(2):
            block = jax.tree.map(lambda weight, i=i: weight[i], tower.blocks)
            found[f"blocks.{i}.out"] = x = block(x, grids, items, model.setup, tile=4)
        found["encoder_out"] = rms_norm(x, tower.final_layernorm[...], EPS)
        placed = at_positions(vision.cfg, number, jnp.asarray(PIXELS), jnp.asarray(GRIDS))
        outputs = merged(vision, *placed, model.setup, len(PIXELS))[0][0]
        return found, {"merged": outputs, "image_embeds": vision.projector(outputs)}

    by_patch, by_token = stages(model.vision)
    for name, got in by_patch.items():
        assert error(got, WANT[name][order]) < 2e-5, name
    for name, got in by_token.items():
        assert error(got, WANT[name]) < 2e-5, name


@pytest.mark.long
@pytest.mark.parametrize("impl", ["pallas_interpret", "triton"])
def test_the_attention_kernels_serve_the_tower(model, impl):
    placed = at_positions(model.vision.cfg, np.arange(1, 15)[None], jnp.asarray(PIXELS), jnp.asarray(GRIDS))

    def both_ways(attention):
        setup = Setup(ComputeConfig(dtype="float32", attention=attention))
        outputs, pull_back = jax.vjp(lambda x: merged(x, *placed, setup, len(PIXELS))[0][0], model.vision)
        return outputs, jax.tree.leaves(pull_back(jnp.sin(WANT["merged"]))[0].tower)

    (outputs, got), (_, want) = (jax.jit(both_ways, static_argnums=0)(name) for name in (impl, "xla"))
    assert error(outputs, WANT["merged"]) < 2e-5
    assert max(map(error, got, want)) < 1e-4


@jax.jit
def run(model, ids, pixels, grids):
    structure, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, pixels):
        logits = nnx.merge(structure, params, rest)(ids, pixel_values=pixels, grid_thws=grids)
        whole = logits if model.mesh is None else jax.reshard(logits, jax.NamedSharding(model.mesh, jax.P()))
        losses = optax.softmax_cross_entropy(whole[:, :-1], jax.nn.one_hot(ids[:, 1:], 128))
        return losses.mean(where=ids[:, 1:] != PLACEHOLDER), logits

    (value, logits), (grads, d_pixels) = jax.value_and_grad(loss, (0, 1), has_aux=True)(params, pixels)
    return value, logits, nnx.merge(structure, grads, rest), d_pixels


def assert_as_released(model):
    loss, logits, grads, _ = run(model, IDS, PIXELS, GRIDS)
    assert error(logits, WANT["logits"]) < 2e-4
    assert error(loss, WANT["loss"]) < 1e-5
    got, want = k3train.hf_tensors(grads), vectors("grad.", "tiny-vision/expected.safetensors")
    assert len(want) == 19
    for name, expected in want.items():
        assert error(got[name], expected) < 1e-3, name


def test_logits_loss_and_every_gradient(model):
    assert_as_released(model)


@pytest.mark.long
def test_the_same_on_a_mesh():
    mesh = jax.make_mesh((2, 2, 2), ("context", "expert", "stage"), devices=jax.devices()[:8])
    assert_as_released(k3train.load(SOURCE, mesh=mesh))


def test_the_gradient_of_the_pixels_is_the_slope_of_the_loss(model):
    slope = run(model, IDS, PIXELS, GRIDS)[3]
    step = 1e-3 * slope / np.linalg.norm(slope)
    above, below = (run(model, IDS, PIXELS + side * step, GRIDS)[0] for side in (1, -1))
    assert error(above - below, 2 * (slope * step).sum()) < 0.02


def test_other_sizes_compile_nothing_and_a_mismatch_is_nan(model):
    run(model, IDS, PIXELS, GRIDS)
    compiled = run._cache_size()
    turned, too_few = GRIDS[:, [0, 2, 1]], GRIDS - np.array([0, 0, 2], np.int32) * (GRIDS[:, 2:] == 10)
    assert 0.01 < error(run(model, IDS, PIXELS, turned)[1], WANT["logits"]) < 10
    assert np.isnan(run(model, IDS, PIXELS, too_few)[1]).all()
    assert run._cache_size() == compiled


@pytest.mark.parametrize("devices", [0, pytest.param(4, marks=pytest.mark.long)])
def test_generation_reads_the_images(model, devices):
    if devices:
        model = k3train.load(
            SOURCE, mesh=jax.make_mesh((2, 2), ("data", "context"), devices=jax.devices()[:4])
        )
    # They end on an image's last token, and in text.
    prompts = [IDS[0, :8].tolist(), IDS[0, :29].tolist(), IDS[0, :2].tolist(), IDS[0].tolist()]
    images = {"pixel_values": np.concatenate([PIXELS[:24], PIXELS, PIXELS])}
    got = k3train.generate(model, prompts, max_tokens=1, grid_thws=GRIDS[[0, 0, 1, 2, 0, 1, 2]], **images)
    assert got == [[WANT["logits"][0, len(prompt) - 1].argmax()] for prompt in prompts]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": WANT["input_ids"]}, "14 tokens, but the ids hold 3 placeholders"),
        ({"pixel_values": PIXELS[:76]}, "80 patches, but pixel_values has 76"),
        ({"pixel_values": PIXELS.reshape(80, -1)}, r"\[patches, 3, 14, 14\]"),
        ({"grid_thws": None}, "together"),
        ({"grid_thws": [[5, 4, 4]]}, "1 to 4 frames"),
        ({"grid_thws": [[1, 5, 16]]}, "even sides"),
    ],
)
def test_bad_inputs_are_named(model, changes, message):
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": IDS, "pixel_values": PIXELS, "grid_thws": GRIDS} | changes)


def test_the_released_sizes():
    released = read_model_config(REFERENCE / "k3-config.json")
    assert released.vision == config("k3_full").model.vision
    assert vision_params(released) == 447_358_976 == total_params(released) - total_params(config("k3").model)
    assert active_params(released) == active_params(config("k3").model)
    block = 1024 * 4608 + 1536 * 1024 + 2 * 1024 * 4096
    assert flops_per_patch(released) == 6 * (588 * 1024 + 27 * block + 4096 * (4096 + 7168) / 4)


def test_an_export_is_what_was_imported(tmp_path):
    export(SOURCE, tmp_path / "out", "f32")
    np.testing.assert_equal(stored(tmp_path / "out"), load_file(SOURCE / "model.safetensors"))
    ours, theirs = (json.loads((path / "config.json").read_text()) for path in (tmp_path / "out", SOURCE))
    assert ours == theirs | {"auto_map": ours["auto_map"]}


def test_a_directory_has_all_of_the_tower_or_none(tmp_path):
    shutil.copy(SOURCE / "config.json", tmp_path)
    tensors = load_file(SOURCE / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if "language" in name}, tmp_path / "model.safetensors")
    text = k3train.load(tmp_path)
    with pytest.raises(ValueError, match="no vision tower"):
        text(IDS, pixel_values=PIXELS, grid_thws=GRIDS)

    save_file(
        {name: x for name, x in tensors.items() if "proj.2" not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"mm_projector\.proj\.2\.weight is missing"):
        k3train.load(tmp_path)
    whole = json.loads((SOURCE / "config.json").read_text())
    whole["vision_config"]["merge_kernel_size"] = [3, 3]
    (tmp_path / "config.json").write_text(json.dumps(whole))
    with pytest.raises(InputError, match=r"vision_config\.merge_kernel_size is \[3, 3\]"):
        k3train.load(tmp_path)
