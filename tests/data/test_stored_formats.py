import json
import pathlib
import shutil

import numpy as np
import pytest

from k3train.data import image_store
from tests.vision.test_documents import first_batches


@pytest.mark.parametrize(("version", "inputs"), [(1, "text*.jsonl"), (2, "captions.jsonl")])
def test_a_stored_token_store_still_gives_the_batches_of_its_inputs(tmp_path, monkeypatch, version, inputs):
    """The stores as `prepare` first wrote each version, beside their inputs. Never make the file again."""
    shutil.unpack_archive(pathlib.Path(__file__).parent / "stores.zip", tmp_path)
    store = tmp_path / f"version-{version}"
    assert json.loads((store / "manifest.json").read_text())["version"] == version
    want = first_batches(str(tmp_path / "inputs" / inputs))
    monkeypatch.delattr(image_store, "row_starts")  # The rows must be the stored ones.
    np.testing.assert_equal(first_batches(store), want)
