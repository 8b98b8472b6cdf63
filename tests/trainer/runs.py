"""One very small run, and ways to start it cheaply and to read what it leaves."""

import functools
import json
import os
import pathlib
import pickle
import random
import re
import time
import types

import jax
import numpy as np
from jax.experimental import serialize_executable

import k3train
from k3train.checkpoint.metadata import digest, read_metadata
from k3train.config.changes import changes as changed_keys
from k3train.config.files import load_config, to_yaml
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.trainer import monitor, run
from k3train.trainer import workdir as workdirs
from k3train.trainer.program import Program

TIMED = ("tokens_per_second", "mfu", "data_wait", "peak_flops")
# Keys that only the host reads. Any other, and so any new one, gets a compiled step of its own.
UNTRACED = re.compile(
    r"(data|eval|checkpoint|recovery|monitor|cluster|cooldown)\..*|train\.(steps|tokens|stop_step|seed)"
    r"|optimizer\.(peak_lr|schedule|warmup_.*|decay_.*|final_lr_fraction)|rl\.(?!ratio_|images).*"
    r"|distill\.(teachers|keep_on_host)"
)


def write_corpus(path, seed=0, documents=24):
    """About nine batches to an epoch."""
    pick = random.Random(seed)
    words = ["the", "cat", "dog", "sat", "ran", "on", "under", "a", "mat", "log", "and", "then"]
    texts = (" ".join(pick.choices(words, k=pick.randint(3, 25))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def toy(corpus, **changes):
    """Two layers, which have one sub-layer of each kind. `changes` are by section."""
    config = k3train.get_config("smoke")
    config.model.update(num_hidden_layers=2, attn_res_block_size=1, hidden_size=16, num_experts=4)
    config.train.update(steps=12, batch_size=4, seq_len=32)
    config.compute.remat = "none"
    config.data.update(path=str(corpus), held_out=0.15)
    config.eval.every, config.checkpoint.every = 0, 4
    config.cluster.check = False  # It would trace the step in every process.
    for section, values in changes.items():
        config[section].update(values)
    return load_config(config)


def toy_file(path, corpus, **changes):
    path.write_text(to_yaml(toy(corpus, **changes)))
    return str(path)


def step_key(config):
    return digest(
        {key: new for key, (_, new) in changed_keys(Config(), config).items() if not UNTRACED.fullmatch(key)}
    )


class TracedOnce(Program):
    """Tracing takes far longer than these runs do, so the compiled step is kept until pytest ends."""

    def lower(self):
        return types.SimpleNamespace(compile=self._compiled)

    def initial_state(self, weights=None):
        if weights is not None or jax.process_count() > 1:
            return super().initial_state(weights)
        return jax.device_put(jax.tree.map(np.copy, self._fresh), self.state_shardings, may_alias=False)

    @functools.cached_property
    def _fresh(self):
        return jax.device_get(super().initial_state())

    def _compiled(self, options):
        name = digest(
            [step_key(self.config), to_dict(self.setup.mesh), jax.process_count(), jax.process_index()]
        )
        path = pathlib.Path(os.environ["K3_TEST_STEPS"]) / name
        if not path.exists():
            # A program from JAX's compile cache cannot be serialised again. An idle option makes it miss.
            options = options | {"xla_gpu_redzone_padding_bytes": time.time_ns() % 2**31}
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(
                pickle.dumps(serialize_executable.serialize(super().lower().compile(options)))
            )
            partial.rename(path)
        devices = list(self.mesh.devices.flat)
        return serialize_executable.deserialize_and_load(*pickle.loads(path.read_bytes()), None, devices)


def speed_up(patch):
    programs = {}

    def program(config, devices):
        key = step_key(config), config.train.seed, tuple(devices or ())
        found = programs.setdefault(key, TracedOnce(config, devices))
        found.config = config
        return found

    patch(run, "Program", program)
    patch(workdirs, "SHARING_SECONDS", 1.0)
    patch(monitor, "peak_flops", lambda device, dtype: (1e9, "a test's figure"))


def train(config, workdir, devices=1, **options):
    return k3train.train(config, workdir, devices=jax.devices()[:devices], **options)


def rows(workdir, name="metrics.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (workdir / name).read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def column(workdir, name):
    return [row[name] for row in rows(workdir)]


def untimed(workdir):
    """What must not depend on where a run was stopped. The step that it stops at has further figures."""
    extra = (*TIMED, "layers", "eval_")
    return [{name: x for name, x in row.items() if not name.startswith(extra)} for row in rows(workdir)]


def events(workdir):
    return [(row["event"], row["step"]) for row in rows(workdir, "events.jsonl")]


def saved(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").glob("*") if path.name.isdecimal())


def arrays(workdir, step):
    """Every array of a checkpoint, read by Orbax alone."""
    import orbax.checkpoint as ocp

    found, path = {}, workdir / "checkpoints" / str(step)
    for item, names in read_metadata(path).checksums.items():
        how = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        found |= ocp.PyTreeCheckpointHandler().restore(path / item, args=ocp.args.PyTreeRestore(None, how))
    return found


def assert_same_run(workdir, reference):
    assert untimed(workdir) == untimed(reference)
    step = saved(reference)[-1]
    ours, theirs = (
        {name: x.tobytes() for name, x in arrays(path, step).items()} for path in (workdir, reference)
    )
    assert ours == theirs


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def largest_array_file(step):
    files = (path for path in (step / "weights").rglob("d/*"))
    return max(files, key=lambda path: path.stat().st_size)
