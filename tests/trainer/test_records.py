"""Rows of metrics, their file, and the rows of a batch that a host reads. No model runs."""

import types

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from k3train.config.execution import MeshConfig
from k3train.config.files import load_config
from k3train.core.mesh import BATCH, build_mesh
from k3train.data.batch import Batch
from k3train.objectives.batches import HostRows
from k3train.trainer import journal
from k3train.trainer.metrics import layer_figures, step_figures


@pytest.mark.parametrize("tail", ["", '{"step": 4}', '{"st', "\0\0\0\n"])
@pytest.mark.parametrize("step", [0, 2, 9])
def test_cutting_leaves_whole_rows_up_to_the_step(tmp_path, tail, step):
    path, lines = tmp_path / "metrics.jsonl", [f'{{"step": {n}}}\n' for n in (1, 2, 3)]
    path.write_text("".join(lines) + tail)
    journal.cut_after(path, step)
    assert path.read_text() == "".join(lines[:step])


def test_numbers_that_are_not_finite_are_null(tmp_path):
    journal.append(tmp_path / "rows", {"loss": float("nan"), "layers": {"0": [float("-inf"), 1.5]}})
    assert (tmp_path / "rows").read_text() == '{"loss": null, "layers": {"0": [null, 1.5]}}\n'


def test_figures_go_to_their_own_layers():
    report = {
        "tokens": 4,
        "stack.moe.load": np.array([[2, 2, 2, 2], [0, 0, 5, 3], [0, 4, 2, 2]]),
        "stack.mla.max_logit": np.array([[150.0, 99.0, -3.0]]),
        "stack.kda.saturated": np.array([0.0, 1.0, 4.0]),
    }
    for kind, layers in {"kda": 3, "mla": 1, "dense": 1, "moe": 3}.items():
        report[f"stack.{kind}.depth_weights"] = np.array([[n, 4 - n] for n in range(layers)])
        report |= {
            f"stack.{kind}.{name}": np.ones(layers) for name in ("output_peak", "grad_norm", "bias_range")
        }
    found = layer_figures(load_config("smoke"), report)
    assert found["idle_experts"] == {"1": 0, "2": 2, "3": 1}
    assert (found["max_logit"], found["clipped_heads"]) == ({"3": 150}, {"3": 1})
    assert found["decay_saturation"] == {"0": 0, "1": 0.25, "2": 1}
    assert (found["depth_weights"]["2.attention"], found["depth_weights"]["2.ffn"]) == (
        [0.5, 0.5],
        [0.25, 0.75],
    )

    common = {"loss": 1, "grad_norm": 1, "skipped": 0, "batch_hash": np.array([1, 2**32 - 1], np.uint32)}
    assert step_figures(common | report)["expert_load_max"] == 2.5
    plain = step_figures(common)
    assert (plain["max_logit"], plain["expert_load_max"], plain["batch_hash"]) == (
        None,
        None,
        "00000001ffffffff",
    )


def test_a_host_reads_only_its_devices_rows():
    regions = [(slice(a, a + 2), slice(b, b + 2)) for a in (2, 4, 10) for b in (0, 2)]
    sharding = types.SimpleNamespace(addressable_devices_indices_map=lambda shape: dict(enumerate(regions)))
    feed, whole = HostRows(sharding, 12, 4), np.arange(48).reshape(12, 4)
    assert feed.slices == [slice(2, 6), slice(10, 12)]
    own = np.concatenate([whole[rows] for rows in feed.slices])
    for region in regions:
        np.testing.assert_array_equal(feed._shard(own, region), whole[region])


def test_a_batch_is_placed_on_a_mesh():
    mesh = build_mesh(MeshConfig(stage=2, expert=2, context=2), jax.devices())
    batch = Batch(*np.arange(4 * 8 * 6, dtype=np.int32).reshape(4, 8, 6))
    np.testing.assert_equal(jax.device_get(HostRows(NamedSharding(mesh, BATCH), 8, 6).place([batch])), batch)
