"""`k3train bench`: tokens a second, and their share of the matmul peak."""

from collections.abc import Iterator

from acceptance.job import Figures, Job, answer


def run(job: Job, figures: Figures) -> Iterator[str]:
    figures["preset"] = preset = "one_gpu" if job.full else "bench"
    figures.update(answer(job.command("bench", preset, {"train.steps": 50}, "--steps=5")))
    if not 0 < figures["mfu"] < 1:
        yield f"An MFU of {figures['mfu']:.0%} cannot be right. Is something else using the device?"
