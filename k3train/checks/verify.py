"""Shows that a config's mesh matches one device, and that a resumed run matches an unbroken one."""

import dataclasses
import json
import pathlib
import tempfile
from typing import NamedTuple

import jax
import numpy as np

from k3train.checkpoint.load import load
from k3train.checkpoint.save import save
from k3train.checks.equivalence import STEPS, Check, compare, routing_flips, run_steps
from k3train.checks.sublayers import check_sublayer
from k3train.config.execution import MeshConfig
from k3train.config.parse import parse, to_dict
from k3train.config.schema import Config
from k3train.console import log
from k3train.core.params import values
from k3train.data.batch import Batch
from k3train.data.loader import Loader
from k3train.errors import InputError
from k3train.execution.build import build
from k3train.planning.memory import estimate_memory
from k3train.trainer.capacity import physical_memory
from k3train.trainer.program import Program
from k3train.trainer.run import train


class Verdict(NamedTuple):
    checks: list[Check]
    routing_flips: list[int]


def _with(config: Config, **sections: dict) -> Config:
    plain = to_dict(config)
    return parse(Config, plain | {name: plain[name] | changes for name, changes in sections.items()})


def _add_boundaries(batch: Batch, seed: int) -> Batch:
    """More document boundaries, so that the rows are packed whatever the data."""
    rows, length = batch.inputs.shape
    ends = np.random.default_rng(seed).random((rows, length)) < min(2 / length, 0.25)
    segment_ids = (batch.segment_ids + np.cumsum(ends, axis=1) - ends) * (batch.segment_ids != 0)
    return batch._replace(segment_ids=segment_ids.astype(np.int32), weights=batch.weights * ~ends)


def _on_one_device(config: Config) -> Program:
    device = jax.local_devices()[0]
    compute = dataclasses.replace(config.compute, offload_activations=False, offload_optimizer=False)
    program = Program(dataclasses.replace(config, mesh=MeshConfig(data=1), compute=compute), [device])
    needed = sum(estimate_memory(program.chosen, device.platform).values())
    available = (device.memory_stats() or {}).get("bytes_limit") or physical_memory()
    if needed > available:
        raise InputError(
            f"on one device this config needs about {needed / 2**30:,.0f} GiB. Verify its mesh with smaller "
            "sizes: override model.* keys, train.seq_len or train.microbatches."
        )
    return program


def _resume_checks(config: Config) -> list[Check]:
    """Through the real loop and real checkpoints. Accelerators may sum in any order, so only CPU is exact."""
    with tempfile.TemporaryDirectory(prefix="k3train-verify-") as scratch:
        whole, broken = pathlib.Path(scratch, "unbroken"), pathlib.Path(scratch, "resumed")
        if base := pathlib.Path(scratch, "base") if config.lora.rank or config.objective == "dpo" else None:
            save(build(config), base)
        for workdir, stop in ((whole, STEPS), (broken, 2), (broken, STEPS)):
            train(_with(config, train={"stop_step": stop}), workdir, init_from=base)
        got, want = (values(load(workdir, trust_code=True, packed=False)) for workdir in (broken, whole))
        rows = [(workdir / "metrics.jsonl").read_text().splitlines() for workdir in (broken, whole)]
    pairs = [(json.loads(a), json.loads(b)) for a, b in zip(*rows, strict=True)]
    losses = [abs(a["loss"] - b["loss"]) if a["loss"] and b["loss"] else np.inf for a, b in pairs]
    weights = {path: float(np.abs(np.asarray(got[path]) - np.asarray(x)).max()) for path, x in want.items()}
    worst, exact = max(weights, key=weights.__getitem__), jax.default_backend() == "cpu"
    return [
        Check("resumed: batches that differ", sum(a["batch_hash"] != b["batch_hash"] for a, b in pairs), 0),
        Check("resumed: losses", max(losses), 0 if exact else 1e-3),
        Check(
            "resumed: weights and biases", weights[worst], 0 if exact else 5e-3, worst * bool(weights[worst])
        ),
    ]


def verify(config: Config) -> Verdict:
    """In float32 and with exact saved activations, whatever the config says, so that the bounds are tight."""
    config = _with(
        config,
        train={"steps": max(config.steps, STEPS), "stop_step": None, "epochs": None},
        # A long warm-up would leave the first steps' changes as small as float32's rounding.
        optimizer={"warmup_fraction": 0.0, "warmup_tokens": None, "decay_tokens": None},
        compute={"dtype": "float32", "saved_activations": "exact"},
        eval={"every": 0},
        checkpoint={"every": 0},
        monitor={"tensorboard": False, "wandb_project": None},
    )
    own = [check for each in config.model.sublayers for check in check_sublayer(config.model, each.kind)]
    if not all(check.passed for check in own):
        return Verdict(own, [])
    sharded = Program(config).with_kernels()
    single, stream = _on_one_device(sharded.config), Loader(config).stream()
    packed = [_add_boundaries(stream.batch(number), number) for number in range(STEPS)]
    batches = [sharded.objective.example_batch(batch) for batch in packed]
    log.info(f"Training {STEPS} steps on {sharded.mesh.size} device(s), then on one.")
    got, want = (run_steps(program, program.initial_state(), batches) for program in (sharded, single))
    log.info("Training an unbroken run, and one that stops and resumes.")
    return Verdict(own + compare(got, want) + _resume_checks(config), routing_flips(got, want))
