"""One call of `k3train sweep`: the checks, the runs, then the results."""

import json

from k3train import storage
from k3train.config.trust import trusting
from k3train.config.unused import unused_keys
from k3train.console import log
from k3train.errors import InputError, K3Error, Preempted
from k3train.runtime.lock import locked
from k3train.runtime.signals import stop_requested
from k3train.sweep import local, slurm
from k3train.sweep.plots import draw_plots
from k3train.sweep.results import Row, gather
from k3train.sweep.workdir import Point, Sweep


def check_data(sweep: Sweep) -> None:
    """Opens each distinct source of the unfinished runs, as the trainer will."""
    from k3train.trainer.inputs import open_inputs

    def kind(point: Point) -> tuple:
        config, idle = point.config, unused_keys(point.config, sweep.named(point))
        return config.data, config.stages, config.model.vocab_size, config.objective, config.qat, *idle

    for point in {kind(point): point for point in sweep.waiting()}.values():
        try:
            with trusting(sweep.trust_code, point.config.user_code):
                data = open_inputs(point.config, sweep.grid.init_from, None, None, sweep.named(point)).data
        except InputError as error:
            raise InputError(f"{point.name}: {error}") from error
        if sweep.grid.metric.startswith("eval_") and not data.can_evaluate():
            raise InputError(
                f"{point.name}: {sweep.grid.metric} needs data.held_out above 0, a validation split or "
                "data.validation. Give one, or use --metric loss."
            )


def run_pending(
    sweep: Sweep, jobs: int | None, sbatch: str | None, cpu_devices: int | None
) -> K3Error | None:
    """Returns what to raise once the results so far have been shown."""
    flags = [f"--cpu-devices={cpu_devices}"] if cpu_devices else []
    if sbatch is None:
        slots = local.make_slots(jobs or 1)
    else:
        slurm.require_slurm()
        each = slurm.read_options(sbatch, on_cpu=bool(cpu_devices))
    check_data(sweep)
    if stop_requested():
        raise Preempted("Nothing was started. Run the same command again to go on.")
    if not storage.is_bucket(sweep.path):
        sweep.path.mkdir(parents=True, exist_ok=True)
    with locked(sweep.path):
        sweep.store()
        if sbatch is None:
            return local.run_here(sweep, slots, flags)
        slurm.submit(sweep, each, jobs, flags)
    return None


def write_results(sweep: Sweep) -> Row:
    """The results so far, which are also written to the workdir, with their plots, if it is a sweep's."""
    results, law = gather(sweep)
    if storage.exists(sweep.runs):
        storage.write_atomically(sweep.path / "results.json", json.dumps(results, indent=1, allow_nan=False))
        for name, content in (files := draw_plots(sweep, results, law)).items():
            storage.write_atomically(sweep.path / "plots" / name, content)
        for pattern in ("arms.png", "curves.png", "scaling.png", "tuning-*.png"):
            for path in (sweep.path / "plots").glob(pattern):
                if path.name not in files:
                    path.unlink()
        if files:
            log.info(f"The plots are in {sweep.path / 'plots'}.")
    return results
