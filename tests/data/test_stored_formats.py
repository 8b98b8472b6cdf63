import json
import pathlib
import shutil

import numpy as np
import pytest

from k3train.data.images import store as image_store
from k3train.data.loader import Loader
from tests.vision.test_documents import seeing


def first_batches(path):
    """Of a run that began with these stores' k3train."""
    config = seeing(data__path=path)
    start = {"version": 1, "sources": [], "tokenizer": "bytes", "held_out": 0, "batch_size": 1, "seq_len": 1}
    stream = Loader(config, None, start | {"seed": 0}).stream()
    return [stream.batch(number) for number in range(4)]


@pytest.mark.parametrize(("version", "inputs"), [(1, "text*.jsonl"), (2, "captions.jsonl")])
def test_a_stored_token_store_still_gives_the_batches_of_its_inputs(tmp_path, monkeypatch, version, inputs):
    """The stores as `prepare` first wrote each version, beside their inputs. Never make the file again."""
    shutil.unpack_archive(pathlib.Path(__file__).parent / "stores.zip", tmp_path)
    store = tmp_path / f"version-{version}"
    assert json.loads((store / "manifest.json").read_text())["version"] == version
    want = first_batches(str(tmp_path / "inputs" / inputs))
    monkeypatch.delattr(image_store, "row_starts")  # The rows must be the stored ones.
    np.testing.assert_equal(first_batches(store), want)
