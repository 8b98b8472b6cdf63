"""What two real processes put on the link between them."""

import json
import pathlib

import pytest

from tests.offline import run_python

SCRIPT = pathlib.Path(__file__).parents[2] / "scripts" / "bench_links.py"


@pytest.mark.long
def test_more_microbatches_send_no_more_and_plan_knows_how_much(tmp_path):
    flags = (
        "--config=smoke",
        "--config.model.hidden_size=512",
        "--config.train.batch_size=32",
        "--cpu-devices=1",
    )
    one, many = map(json.loads, run_python(tmp_path, SCRIPT, *flags, needs=()).splitlines())
    print(one, many)
    assert many["bytes"] < 1.2 * one["bytes"]
    assert many["planned_bytes"] == pytest.approx(many["bytes"], rel=0.1)
