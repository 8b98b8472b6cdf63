"""Held-out loss unrounded, rounded to MXFP4 afterwards, and with QAT: python scripts/qat_quality.py DIR

For each seed, one `tiny` run is forked at START, and its two halves see the same batches. Both MXFP4 figures
are of real exports. Run it again to go on where it stopped.
"""

import contextlib
import io
import json
import pathlib
import shutil
import sys

import numpy as np

from k3train.cli.main import main as k3train

SEEDS, STEPS, START = (0, 1, 2), 300, 226


def command(*words: object) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if code := k3train([*map(str, words), "--json"]):
            sys.exit(code)
    return json.loads(printed.getvalue())


def losses(folder: pathlib.Path, seed: int) -> list[float]:
    def train(workdir: pathlib.Path, *more: str) -> None:
        keys = f"train.seed={seed}", f"train.steps={STEPS}", "eval.every=0", *more
        command("train", "--config=tiny", f"--workdir={workdir}", *(f"--config.{key}" for key in keys))

    full, qat = folder / "full", folder / "qat"
    if not qat.exists():
        train(full, f"train.stop_step={START - 1}")
        shutil.copytree(full, folder / "copy", dirs_exist_ok=True).rename(qat)
    train(full)
    train(qat, f"qat.start_step={START}")
    exports = [run.with_suffix(".mxfp4") for run in (full, qat)]
    for export in exports:
        if not export.exists():
            command("export", export.with_suffix(""), "--out", export, "--format=mxfp4", "--no-parity")
    return [
        command("eval", source, "--held-out", full / "config.yaml", "--seq-len=256")["loss"]
        for source in (full, *exports)
    ]


def main(folder: str) -> None:
    table = np.array([losses(pathlib.Path(folder, f"seed-{seed}"), seed) for seed in SEEDS])
    print("| Seed | Full precision | Rounded afterwards | QAT |\n|---|--:|--:|--:|")
    for name, (full, *others) in zip((*SEEDS, "Mean"), (*table, table.mean(0)), strict=True):
        print(f"| {name} | {full:.4f} | {' | '.join(f'{x:.4f} ({x - full:+.4f})' for x in others)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
