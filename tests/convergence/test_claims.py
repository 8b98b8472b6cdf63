"""What the scripts behind docs/measurements.md show."""

import subprocess
import sys

import numpy as np
import pytest

from scripts import break_and_test, plot_balancing, plot_qk_clip


def test_quantile_balancing_evens_out_896_experts_long_before_the_sign_step():
    loads = plot_balancing.busiest(6)
    assert min(loads["none"]) > 8 and loads["quantile"][0] == loads["none"][0]
    assert 4 < loads["sign"][-1] < loads["none"][-1]
    assert max(loads["quantile"][3:]) < 1.6


@pytest.mark.long
def test_qk_clip_holds_logits_that_otherwise_explode(tmp_path):
    threshold = plot_qk_clip.THRESHOLD
    (free, _), (held, losses) = (plot_qk_clip.logits_and_losses(tmp_path, x) for x in (None, threshold))
    assert np.median(free[-20:]) > 4 * threshold
    assert threshold / 2 < np.median(held[-50:]) < 1.5 * threshold and held.max() < 2.5 * threshold
    assert np.isfinite(losses).all()


@pytest.mark.parametrize("name", break_and_test.FAULTS)
def test_each_fault_still_applies(name):
    fault = break_and_test.FAULTS[name]
    compile(source := break_and_test.broken_source(fault), fault.file, "exec")
    assert source != (break_and_test.ROOT / fault.file).read_text()


@pytest.mark.long
def test_each_fault_turns_a_test_red(tmp_path):
    command = [sys.executable, break_and_test.__file__, tmp_path, "--tests=quick"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "RED converge: quick (expert_load_max)" in printed.partition("sign:")[2]
