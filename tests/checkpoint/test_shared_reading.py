"""Released weights read by several processes: the values of a plain read, and each byte fetched once."""

import functools
import json
import sys

import jax
import numpy as np
import pytest

import k3train
from k3train.checkpoint.export.write import export
from k3train.checkpoint.hf.layout import from_released
from k3train.checkpoint.hf.reader import ReleasedReader
from k3train.checkpoint.hf.shared_reading import read_together
from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh, device_count
from k3train.core.params import shardings, values
from k3train.storage import as_path
from tests.checkpoint.sources import INDEX, save, stored, toy
from tests.trainer import runs
from tests.trainer.commands import assert_exit

pytest_plugins = ["tests.trainer.fixtures"]

# One of each way in which a released tensor maps to ours.
KINDS = ("embed_tokens", "stack.moe.w2", "stack.mla.v_b_proj", "stack.kda.q_conv1d", "read.res_proj")

LOAD = """
import json, sys, jax, numpy as np
folder, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize("127.0.0.1:7601", 4, process, cluster_detection_method="deactivate")
import k3train
from k3train.checkpoint.hf import reader
from k3train.core.params import values

whole, sizes, read = values(k3train.load(folder)), [], reader.read_tensor
reader.read_tensor = lambda *args: sizes.append((x := read(*args)).nbytes) or x
found = values(k3train.load(folder, mesh=jax.make_mesh((2, 2), ("data", "expert"))))
for path, x in found.items():
    for shard in x.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(whole[path])[shard.index], path)
print("read", sum(sizes))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    export(save(folder / "run", toy(qat__start_step=1)), folder / "out", "mxfp4", 30_000)
    return folder / "out"


@pytest.mark.parametrize(
    "mesh",
    [
        MeshConfig(data=3, expert=2),
        pytest.param(MeshConfig(replica=2, stage=2, data=2, context=2), marks=pytest.mark.long),
        pytest.param(MeshConfig(data=2, expert=4, context=2), marks=pytest.mark.long),
    ],
)
def test_a_replica_reads_each_row_once(released, mesh):
    reader, model = ReleasedReader(as_path(released)), k3train.load(released, packed=False)
    where = shardings(model, build_mesh(mesh, jax.devices()[: device_count(mesh)]))
    for path in KINDS:
        want, asked = values(model)[path], []
        tensors = {tensor.place: tensor for tensor in reader._tensors if path in tensor.paths}
        convert = functools.partial(from_released, model.cfg, path, want.shape[len(min(tensors)) :])

        def read(tensor, rows, asked=asked):
            asked.extend((tensor.name, row) for row in rows)
            return reader.read(tensor, rows)

        np.testing.assert_array_equal(read_together(tensors, read, convert, want, where[path]), want)
        rows = [(tensor.name, row) for tensor in tensors.values() for row in range(tensor.shape[0])]
        assert sorted(asked) == sorted(rows * mesh.replica)


@pytest.mark.long
def test_each_of_four_processes_reads_a_quarter(released, commands):
    processes = [commands.start(sys.executable, "-c", LOAD, released, index) for index in range(4)]
    assert_exit(processes, 0)
    counts = [int(process.stdout.split()[-1]) for process in processes]
    total = json.loads((released / INDEX).read_text())["metadata"]["total_size"]
    vectors = sum(x.nbytes for x in stored(released).values() if x.ndim == 1)
    print(f"{counts} of {total} bytes, of which {vectors} are in vectors")
    assert max(counts) < 1.05 * total / 4 + vectors


@pytest.mark.long
def test_two_processes_start_from_an_export_as_from_its_checkpoint(corpus, commands, tmp_path):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, mesh={"expert": 2}, train={"steps": 1})
    export(save(tmp_path / "run", runs.toy(corpus)), tmp_path / "out", "f32")
    for name in ("run", "out"):
        start = f"--init-from={tmp_path / name}"
        assert_exit(commands.train(config, tmp_path / f"from-{name}", start, processes=2), 0)
    runs.assert_same_run(tmp_path / "from-out", tmp_path / "from-run")
