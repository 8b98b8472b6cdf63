"""Exports from and to S3, on a server in a network that has nothing but loopback."""

import pytest

from tests.offline import PORT, S3_SERVER, run_python

SCRIPT = f"""
import sys
import fsspec, moto.server, numpy as np, pytest
from orbax.checkpoint._src.serialization import tensorstore_utils
import k3train
from k3train.checkpoint.export.write import export
from k3train.errors import InputError
from k3train.execution.model import Model
from tests.checkpoint.sources import save, toy
from tests.toys import random_weights

moto.server.ThreadedMotoServer("127.0.0.1", {PORT}, verbose=False).start()
s3, local = fsspec.filesystem("s3", use_listings_cache=False), sys.argv[1]
s3.mkdir("bucket")
unpatched = tensorstore_utils.build_kvstore_tspec
save("s3://bucket/run", toy(qat__start_step=1))
export("s3://bucket/run", "s3://bucket/out", "mxfp4", 30_000)
export(save(local + "/run", toy(qat__start_step=1)), local + "/out", "mxfp4", 30_000)
np.testing.assert_equal(*(k3train.hf_tensors(k3train.load(x + "/out")) for x in ("s3://bucket", local)))
with pytest.raises(InputError, match="never overwritten"):
    export("s3://bucket/run", "s3://bucket/out", "f32")

k3train.save(k3train.load("s3://bucket/run"), "s3://bucket/model")
np.testing.assert_equal(*(k3train.hf_tensors(k3train.load(x)) for x in ("s3://bucket/model", local + "/run")))
assert tensorstore_utils.build_kvstore_tspec is unpatched

s3.rm(shard := s3.glob("bucket/out/model-00002-*")[0])
with pytest.raises(InputError, match=shard):
    k3train.load("s3://bucket/out")
s3.rm("bucket/out/config.json")
with pytest.raises(InputError, match="never overwritten"):
    export("s3://bucket/run", "s3://bucket/out", "f32")

weights = random_weights(Model(toy().model))
weights["stack.moe.w2"][0, 3] = np.nan
with pytest.raises(InputError, match="NaN"):
    export(save(local + "/broken", toy(), weights=weights), "s3://bucket/broken", "f32", 30_000)
assert not s3.find("bucket/broken")
"""


@pytest.mark.long
def test_from_a_bucket_to_a_bucket(tmp_path):
    run_python(tmp_path, "-c", SCRIPT, tmp_path, needs=S3_SERVER)
