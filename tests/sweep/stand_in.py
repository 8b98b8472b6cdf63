"""Takes the place of `k3train train`, and writes the files of a run whose loss is a known function.

$BEFORE is Python that it runs first. It imports little, so that a test can afford dozens of runs.
"""

import json
import math
import os
import pathlib
import re
import sys

folder = pathlib.Path(sys.argv[sys.argv.index("--workdir") + 1])
text = pathlib.Path(sys.argv[sys.argv.index("--config") + 1]).read_text()
(folder / "config.yaml").write_text(text)


def key(name):
    return re.search(rf"^  {name}: (.*)$", text, re.MULTILINE)[1]


def append(path, **row):
    with open(path, "a") as file:
        file.write(json.dumps(row) + "\n")


rate, seed, adamw = float(key("peak_lr")), int(key("seed")), key("name") == "adamw"
steps = int(float(key("tokens"))) // 512 if key("steps") == "null" else int(key("steps"))
cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
call = {"cores": cores, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "words": sys.argv[1:]}
append(os.environ["CALLS"], rate=rate, seed=seed, adamw=adamw, **call)
append(folder / "events.jsonl", step=0, event="start")
exec(os.environ.get("BEFORE", ""))
if rate > 0.5:
    append(folder / "events.jsonl", step=3, event="diverged")
    sys.exit(3)

# Muon is best at 0.01, and AdamW at 0.001, where it is 0.1 worse.
loss = 1 + 0.1 * adamw + 0.2 * math.log10(rate / (0.001 if adamw else 0.01)) ** 2 + 0.01 * seed
loss += 32 / int(key("hidden_size")) + (20 / steps) ** 0.5 - 2
append(
    folder / "metrics.jsonl",
    step=steps,
    tokens=512 * steps,
    eval_loss=loss + 2,
    eval_accuracy=1 / (loss + 2),
    eval_reward=-loss,
)
append(folder / "events.jsonl", step=steps, event="finish")
