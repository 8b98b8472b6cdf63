"""Scores the chain of posttrain.sh on held-out problems, and plots its runs: posttrain_results.py FOLDER"""

import contextlib
import dataclasses
import pathlib
import sys

import numpy as np
from matplotlib.figure import Figure

from k3train.checkpoint.source import open_source
from k3train.cli.arguments import print_table
from k3train.config.files import load_config
from k3train.core.params import fill, values
from k3train.execution.model import Model
from k3train.objectives.rl import responses, teachers
from k3train.objectives.rl.sampler import Sampler
from k3train.objectives.rl.tasks import PromptSet, Task
from k3train.objectives.rl.workers import Workers
from k3train.report.runs import read_runs
from k3train.runtime.devices import configure_runtime
from k3train.trainer.program import Program

RL_RUNS = ("rl", "rl-high", "rl-low", "rl-sorting", "rl-lookup")
PLOTS = (
    ("loss", "SFT: loss", ("sft",)),
    ("reward", "RL: verifier's score", RL_RUNS),
    ("response_length", "RL: tokens in a response", RL_RUNS),
    ("teacher_kl", "Distillation: KL to the teachers", ("distill",)),
    ("reward", "Distillation: verifier's score", ("distill",)),
    ("acceptance_rate", "Draft: acceptance rate", ("draft",)),
)


def plot(folder: pathlib.Path) -> None:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    for axes, (field, title, names) in zip(figure.subplots(2, 3).flat, PLOTS, strict=True):
        for name, run in zip(names, read_runs([str(folder / name) for name in names]), strict=True):
            axes.plot(run.series[field].steps, run.series[field].values, label=name, linewidth=1)
        axes.set(title=title, xlabel="step", yscale="log" if field == "loss" else "linear")
        axes.grid(alpha=0.3)
        if field == "response_length":
            axes.legend(fontsize=8)
    figure.savefig(folder / "curves.png", dpi=80)


def rollout_error(sampler: Sampler, model: Model, task: Task, seq_len: int) -> np.ndarray:
    """Between each sampled token's log-probability and that of a training pass over its whole row."""
    groups = responses.try_out(sampler, model, task, None)
    batch = responses.as_batch(groups, [[0.0]] * len(groups), seq_len)
    return np.abs(teachers.log_probs(model, batch, 64) - batch.old_log_probs)[batch.weights > 0]


def score(folder: pathlib.Path, workers: Workers) -> None:
    config = load_config(folder / "distill/config.yaml")
    tokenizer, seq_len = open_source(folder / "sft").tokenizer(), config.train.seq_len
    sampler = Sampler(config.rl, tokenizer, config.train.batch_size, seq_len, workers.start)

    fetch, rows = teachers.FrozenModels(Program(config).model, keep_on_host=True).fetch, []
    tasks = PromptSet(config, tokenizer, None).items
    for task in tasks:
        for name, src, effort in (
            ("SFT", folder / "sft", task.effort),
            ("teacher", task.teacher, None),
            ("student", folder / "distill", task.effort),
            ("export", folder / "export", task.effort),
        ):
            groups = responses.try_out(
                sampler, fetch(str(src)), dataclasses.replace(task, effort=effort), None
            )
            found = responses.figures(groups)
            kl = responses.kl_to_teacher(groups, responses.teacher_scores(groups, fetch, seq_len, 64))
            rows.append(
                (task.name, name, f"{found['reward']:.3f}", f"{found['response_length']:.1f}", f"{kl:.4f}")
            )
    print_table(("Task", "Model", "Score", "Tokens", "KL to the teacher"), rows)

    student = fetch(str(folder / "distill"))
    plain = fill(teachers.for_sampling(student, student.cfg, None), values(student))
    for name, model in (("on", student), ("off", plain)):
        error = rollout_error(sampler, model, tasks[0], seq_len)
        print(f"Log-probabilities at rollout and in training, QAT {name}: ", end="")
        print(f"{error.mean():.1e} apart on average, {error.max():.1e} at most")


if __name__ == "__main__":
    configure_runtime()
    plot(pathlib.Path(sys.argv[1]))
    with contextlib.closing(Workers(2, 30)) as workers:
        score(pathlib.Path(sys.argv[1]), workers)
