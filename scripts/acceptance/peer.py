"""KDA beside flash-linear-attention, forward and backward, on one row of 8,192 tokens in bfloat16."""

import os
from collections.abc import Iterator

from acceptance.job import Figures, Job
from k3train.checks.kernel_table import FLA, measure_op, why_no_peer
from k3train.ops import auto
from k3train.ops.kda.trial import Kda
from k3train.runtime.devices import configure_runtime

HEADS = (16, 96)


def compare(rows: list[Figures], figures: Figures) -> Iterator[str]:
    """`ratio` is our fastest tiling's time over theirs."""
    figures["rows"] = rows = [row for row in rows if row["backend"].startswith((FLA, "triton"))]
    ours = [row["seconds"] for row in rows if row["backend"] != FLA and "seconds" in row]
    [theirs] = (row for row in rows if row["backend"] == FLA)
    if "seconds" not in theirs or not ours:
        yield f"Nothing to compare: {'; '.join(row['skipped'] for row in rows if 'skipped' in row)}"
        return
    figures["ratio"] = min(ours) / theirs["seconds"]
    error = theirs.get("error", 0)
    if error is None or error > 2 * auto.TOLERANCE["bfloat16"]:
        yield f"{FLA} gives another output, so the times are not of the same work."


def run(job: Job, figures: Figures) -> Iterator[str]:
    if reason := why_no_peer(job.platform):
        figures["skipped"] = f"{FLA} {reason}"
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs some of the GPU too.
    configure_runtime()
    for heads in HEADS if job.full else HEADS[:1]:
        rows = list(measure_op(Kda(1, 8192, heads, 128, 128), "bfloat16"))
        yield from compare(rows, figures.setdefault(f"{heads} heads", {}))
