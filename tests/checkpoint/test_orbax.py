"""Checkpoints as stored: checksums, versions, meshes and `k3train.load`."""

import json
import os
import pathlib

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import k3train
from k3train.checkpoint import checkpointer, steps
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.export import slices
from k3train.checkpoint.metadata import METADATA, TOKENIZER
from k3train.checkpoint.source import open_source
from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh
from k3train.core.params import values
from k3train.errors import Damaged, InputError
from k3train.storage import as_path
from k3train.tokenizers.base import ByteTokenizer
from k3train.trainer import resume
from k3train.trainer.program import Program
from k3train.trainer.state import stored
from k3train.trainer.workdir import open_workdir
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]

RELEASED = pathlib.Path(__file__).parents[1] / "reference" / "tiny"


def assert_holds(model, workdir, step):
    expected = runs.arrays(workdir, step)
    for path, x in values(model).items():
        np.testing.assert_array_equal(x, expected[path])


def test_a_checksum_sees_bits_and_places_but_not_the_mesh():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    flipped = x.copy()
    flipped.view(np.uint32)[2, 3] ^= 1
    mesh = build_mesh(MeshConfig(context=2), jax.devices()[:8])
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data", "context")))
    found = checksums({"x": x, "flipped": flipped, "rows": x[::-1], "columns": x[:, ::-1], "negated": -x})
    assert len(set(found.values())) == 5
    # The number itself is part of the format.
    assert checksums({"x": sharded})["x"] == found["x"] == 3602015235


def test_load_reads_a_workdir_or_one_step(unbroken):
    assert_holds(k3train.load(unbroken), unbroken, 12)
    assert_holds(k3train.load(str(unbroken / "checkpoints/3")), unbroken, 3)
    assert open_source(unbroken).tokenizer().identity == "bytes"
    assert open_source(RELEASED).tokenizer() is None


def test_load_passes_over_damage_only_in_a_workdir(unbroken, copy_until, said):
    workdir = copy_until(4, 8)
    os.truncate(runs.largest_array_file(workdir / "checkpoints/8"), 100)
    assert_holds(k3train.load(workdir), unbroken, 4)
    assert "Skipping a damaged checkpoint" in said.text
    with pytest.raises(Damaged, match="checkpoints/8/weights"):
        k3train.load(workdir / "checkpoints/8")
    (workdir / "checkpoints/4" / TOKENIZER).write_text('{"kind": "bites"}')
    with pytest.raises(Damaged, match="checksum"):
        open_source(workdir / "checkpoints/4").tokenizer()


def test_a_newer_format_and_other_folders_are_refused(copy_until, tmp_path):
    workdir = copy_until(4, 8)
    path = workdir / "checkpoints/8" / METADATA
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    for src, message in [
        (workdir, "version 3"),
        (tmp_path, "neither"),
        (tmp_path / "absent", "no such folder"),
    ]:
        with pytest.raises(InputError, match=message):
            k3train.load(src)


def test_only_whole_steps_count_and_only_leftovers_are_removed(tmp_path):
    for name in ("9", "10", "11.orbax-checkpoint-tmp", "3.deleted", "8.damaged", "notes", "007"):
        (tmp_path / name).mkdir()
    folder = as_path(tmp_path)
    assert steps.whole_steps(folder) == [9, 10]
    assert steps.remove_leftovers(folder) == [11]
    assert sorted(os.listdir(tmp_path)) == ["007", "10", "8.damaged", "9", "notes"]


def test_saved_on_eight_devices_read_on_one_and_resumed_on_four(
    corpus, unbroken, quick, copy_until, monkeypatch
):
    workdir, config = copy_until(4), runs.toy(corpus, mesh={"expert": 2, "context": 2})
    with open_workdir(as_path(workdir)) as folder:
        like = Program(config, jax.devices()[:8]).abstract_state
        state, progress, _ = resume.restore(folder, lambda _: like)
        assert state.params["lm_head"].addressable_shards[0].data.size == 16 * 288 // 8
        steps.remove_step(folder.checkpoints, 4)
        monkeypatch.setattr("k3train.checkpoint.arrays.CHUNK_BYTES", 1024)
        writer = checkpointer.Checkpointer(folder.checkpoints, config, ByteTokenizer())
        writer.save(4, stored(state), progress.to_json())
        writer.wait()

    arrays = slices.SliceReader(as_path(workdir / "checkpoints/4"))._arrays.values()
    assert max(4 * np.prod(x.chunk_layout.read_chunk.shape) for x in arrays) <= 1024
    assert_holds(k3train.load(workdir), unbroken, 4)
    sharded = k3train.load(workdir, mesh=jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]))
    assert sharded.lm_head[...].addressable_shards[0].data.shape == (8, 288)
    runs.train(runs.toy(corpus, mesh={"context": 2}), workdir, devices=4)
    assert runs.column(workdir, "batch_hash") == runs.column(unbroken, "batch_hash")
    assert runs.column(workdir, "loss") == pytest.approx(runs.column(unbroken, "loss"), abs=1e-3)
