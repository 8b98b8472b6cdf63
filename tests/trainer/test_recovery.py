"""The spike detector, the naming of layers, the batches to skip, and the watchdog. No model runs."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from k3train.config.files import load_config
from k3train.trainer.recovery import WINDOW, Health, Rollbacks, first_bad_layer, last_good_step

CONFIG = load_config("smoke")
KINDS = ("kda", "mla", "dense", "moe")


def report(loss, **changes):
    found = {"loss": loss, "finite": np.isfinite(loss)}
    for kind in KINDS:
        for name in ("output_peak", "grad_norm"):
            found[f"stack.{kind}.{name}"] = np.ones(len(CONFIG.model.layers_of(kind)))
    return found | changes


def longest_streak(losses, config=CONFIG):
    health, longest = Health(), 0
    for step, loss in enumerate(losses, 1):
        health.observe(config, step, report(loss))
        longest = max(longest, health.bad_steps)
    return longest


@pytest.mark.parametrize("floor, noise", [(2.0, 0.01), (2.0, 0.4), (4.0, 1.0), (0.001, 0.05)])
def test_healthy_noisy_runs_start_no_rollback(floor, noise):
    for seed in range(3):
        curve = floor + 4 * np.exp(-np.arange(1000) / 50)
        losses = np.abs(curve + noise * np.random.default_rng(seed).standard_t(3, 1000))
        assert longest_streak(losses) < CONFIG.recovery.patience


def test_a_spike_counts_for_as_long_as_it_lasts():
    losses = [*(2 + 0.02 * np.sin(np.arange(100))), *[2.7] * 200, 2.0]
    assert longest_streak(losses) == 200
    assert longest_streak(losses, load_config("smoke", {"recovery.spike_rise": "None"})) == 0
    assert longest_streak([5.7, 900.0, 80.0, np.nan]) == 3


def test_the_detector_goes_through_json_unchanged():
    health = Health()
    for step, loss in enumerate([2.0] * 100 + [9.0], 1):
        health.observe(CONFIG, step, report(loss))
    assert Health(**json.loads(json.dumps(dataclasses.asdict(health), allow_nan=False))) == health
    assert len(health.losses) == WINDOW and health.cause.startswith("At step 101 the loss rose from 2 to 9")


@pytest.mark.parametrize(
    "loss, changes, words",
    [
        (
            np.nan,
            {"stack.moe.output_peak": [1, np.inf, np.inf], "stack.mla.output_peak": [np.inf]},
            "2 (moe)",
        ),
        (2.0, {"finite": False, "stack.kda.grad_norm": [np.nan, np.nan, 1]}, "backward is layer 1 (kda)"),
        (np.nan, {}, "output head"),
        (9.0, {"stack.kda.output_peak": [1, 1, 3], "stack.mla.output_peak": [50]}, "layer 2 (kda)"),
        (9.0, {"stack.dense.output_peak": [1.5]}, "layer 0 (dense) grew most"),
    ],
)
def test_the_first_bad_layer_is_named(loss, changes, words):
    health = Health()
    health.observe(CONFIG, 1, report(2.0))
    assert words in first_bad_layer(CONFIG.model, report(loss, **changes), health.peaks)


def test_each_attempt_skips_more_but_nothing_that_the_checkpoint_has_read():
    first = Rollbacks().after_rollback(target=100, first_bad=110, step=114, batch=113)
    assert first == Rollbacks(list(range(108, 114)), 1, 114)
    second = first.after_rollback(target=100, first_bad=110, step=114, batch=119)
    assert second == Rollbacks(list(range(105, 120)), 2, 114)
    third = second.after_rollback(target=100, first_bad=110, step=114, batch=128)
    assert third == Rollbacks(list(range(100, 129)), 3, 114)
    assert (third.attempts_at(114 + WINDOW), third.attempts_at(115 + WINDOW)) == (3, 0)


def test_the_step_to_go_back_to():
    assert last_good_step([10, 20, 30], first_bad=22) == 20
    assert last_good_step([10, 20, 30], first_bad=21) == 10
    assert last_good_step([1000, 1002], first_bad=1001) == 1000
    assert last_good_step([20], first_bad=19) == 0


def test_the_watchdog_allows_for_slow_work_then_dumps_stacks():
    script = """
import time
from k3train.config.run import RecoveryConfig
from k3train.runtime.watchdog import Watchdog, note_progress

def stuck_here():
    time.sleep(600)

with Watchdog(RecoveryConfig(step_timeout=0.5)) as watchdog:
    with watchdog.allowing("Compiling"):
        time.sleep(1)
    for _ in range(20):
        time.sleep(0.05)
        note_progress()
    print("compiled", flush=True)
    stuck_here()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (1, "compiled\n")
    assert "recovery.step_timeout" in result.stderr and "in stuck_here" in result.stderr
