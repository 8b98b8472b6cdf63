"""The figures of `k3train plan`: the planner's, and those of a real compile if one is asked for."""

import dataclasses
import json
import shlex
from typing import Any

from k3train.config.execution import MeshConfig
from k3train.config.parse import to_dict
from k3train.config.run import UNCOUNTED
from k3train.config.schema import Config
from k3train.console import log
from k3train.core.hardware import Hardware, Rates, hardware_named
from k3train.core.mesh import AXES
from k3train.errors import InputError
from k3train.parallel.expert import dispatch_of
from k3train.planning import counts
from k3train.planning.choices import fits_host
from k3train.planning.plan import Plan, plan_as_given, suggest
from k3train.planning.step_time import estimate_seconds
from k3train.planning.work import estimate_work

_LINKS = ("near", "far", "host")


@dataclasses.dataclass(frozen=True)
class Question:
    """What `plan` is asked about a config."""

    hardware: str | None
    devices: int
    cpu_domain: int
    """The CPU devices of a process."""
    rates: Rates
    """Those that replace the assumed ones."""
    price: float | None
    compiling: bool
    insist: bool
    """Never to replace the config's mesh by the suggested one."""

    def describe(self) -> Hardware:
        hardware = hardware_named(self.hardware)
        return hardware if self.hardware else dataclasses.replace(hardware, domain=self.cpu_domain)


def _given(section: Any) -> dict[str, Any]:
    """Its keys that are not at their defaults."""
    defaults = to_dict(type(section)())
    return {
        name: _given(inner) if dataclasses.is_dataclass(inner := getattr(section, name)) else value
        for name, value in to_dict(section).items()
        if value != defaults[name]
    }


def _flags(whole: Config, stage: int, plan: Plan) -> str:
    """The overrides that turn a stage's config into the plan's. What the hardware decides needs none."""
    config, microbatches = whole.stage(stage), plan.config.train.microbatches
    keys = {"mesh": (*AXES, "interleave"), "compute": ("offload_activations", "offload_optimizer")}
    changes = {
        section: {
            name: wanted
            for name in names
            if (wanted := getattr(getattr(plan.config, section), name))
            != getattr(getattr(config, section), name)
        }
        for section, names in keys.items()
    }
    if whole.stages:  # The other stages must keep their layouts.
        stages = [_given(each) for each in whole.stages]
        stages[stage] |= {key: _given(getattr(config, key)) | own for key, own in changes.items() if own}
        stages[stage]["microbatches"] = microbatches
        return f"--config.stages={shlex.quote(json.dumps(stages))}"
    flags = [f"--config.{key}.{name}={x}" for key, own in changes.items() for name, x in own.items()]
    return " ".join([*flags, f"--config.train.microbatches={microbatches}"])


def _plans(config: Config, asked: Question, rates: Rates) -> tuple[Plan, Plan | None]:
    """The one to show, and the suggested one."""
    hardware = asked.describe()
    best = suggest(config, hardware, asked.devices, rates) if asked.hardware else None
    if best and config.mesh == MeshConfig() and asked.devices > 1 and not asked.insist:
        return best, best
    try:
        return plan_as_given(config, asked.devices, hardware), best
    except InputError as error:
        if asked.insist or not best:
            raise
        log.warning(f"Showing the suggested mesh, since the config's will not do: {error}")
        return best, best


def _compiled(plan: Plan, asked: Question, rates: Rates, model_flops: float) -> dict[str, Any]:
    """Counts replace estimates. Only a GPU's schedule can be followed."""
    from k3train.checks import costs
    from k3train.checks.compile import compile_step
    from k3train.checks.timeline import time_step

    log.info("Compiling the step. A large one takes minutes.")
    compiled, mesh = compile_step(plan.config, asked.hardware, asked.devices), plan.config.mesh
    flops, sent = costs.flops_by_precision(compiled.jaxpr), costs.bytes_by_link(compiled.jaxpr, mesh)
    figures = {
        "compiled_bytes_per_device": compiled.bytes,
        "executed_flops_by_precision": flops,
        "executed_over_model_flops": flops.total() / model_flops,
        "collective_bytes": costs.collective_bytes(compiled.jaxpr),
    }
    if plan.hardware.platform == "gpu":
        timing = time_step(compiled.text, rates, mesh.domain or asked.devices)
        sent, figures["memory_traffic_bytes"] = timing.amounts, timing.amounts["all_memory"]
        figures |= {"seconds_by_cause": timing.seconds.positive(), "time_is_from": "the compiled schedule"}
    return figures | {"bytes_by_link": {link: sent[link] for link in _LINKS}}


def _days(config: Config, stage: int, seconds: float) -> float:
    span = config.spans[stage]
    return (span.last - span.first + 1) * seconds / 86400


def _other_days(whole: Config, stage: int, asked: Question, rates: Rates) -> float | None:
    """Those of the other stages on their own meshes, if these devices can form them all."""
    try:
        return sum(
            _days(whole, at, plan_as_given(whole.stage(at), asked.devices, asked.describe()).seconds(rates))
            for at in range(len(whole.spans))
            if at != stage
        )
    except InputError:
        return None


def plan_figures(whole: Config, stage: int, asked: Question) -> dict[str, Any]:
    """For one stage of a run, counted from 0."""
    config, hardware, devices = whole.stage(stage), asked.describe(), asked.devices
    rates = hardware.rates | asked.rates
    flops = counts.flops_per_token(config.model, config.train.seq_len, config.tuning)
    (plan, best), tokens = _plans(config, asked, rates), config.train.batch_size * config.train.seq_len
    chosen, sent = plan.config, estimate_work(plan.config, hardware.platform).total
    figures: dict[str, Any] = {
        "total_params": counts.total_params(config.model),
        "active_params": counts.active_params(config.model),
        "flops_per_token": flops,
        "devices": devices,
        "mesh": {axis: getattr(chosen.mesh, axis) for axis in AXES},
        "mesh_is_suggested": plan is best,
        "microbatches": chosen.train.microbatches,
        "choices": {
            "dispatch": dispatch_of(chosen.mesh),
            "remat": chosen.compute.remat,
            **{name: getattr(chosen.mesh, name) for name in ("domain", "keep_weights", "in_flight")},
        },
        "bubble": plan.bubble,
        "padding_layers": plan.padding,
        "bytes_per_device": plan.bytes_per_device,
        "bytes_by_kind": plan.memory,
        "host_bytes_per_device": plan.host_bytes,
        "bytes_by_link": {link: sent[link] for link in _LINKS},
        "seconds_by_cause": estimate_seconds(chosen, hardware.platform, rates),
        "time_is_from": "a formula",
        "rates": rates,
        "assumed_rates": [name for name in rates if name not in asked.rates],
    }
    if config.model.vision:
        figures["vision_params"] = counts.vision_params(config.model)
        figures["flops_per_patch"] = counts.flops_per_patch(config.model)
    if asked.compiling:
        figures |= _compiled(plan, asked, rates, flops * tokens / devices)

    seconds = sum(figures["seconds_by_cause"].values())
    # As in a run's log, a CPU's peak is what its matmuls reach.
    peak = hardware.peak_flops if asked.hardware else rates["float32"]
    figures |= {
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": flops * tokens / seconds / devices / peak,
        "cross_host_bytes_per_token": figures["bytes_by_link"]["far"] * devices / tokens,
    }
    days = {"": _days(whole, stage, seconds)}
    if len(whole.spans) > 1 and (others := _other_days(whole, stage, asked, rates)) is not None:
        days["_of_all_stages"] = days[""] + others
    for suffix, count in days.items():
        is_known = whole.steps != UNCOUNTED  # Epochs depend on the data.
        cost = asked.price * 24 * count * devices if is_known and asked.price is not None else None
        figures |= {f"days{suffix}": count if is_known else None, f"cost{suffix}": cost}
    if asked.hardware:
        limit = figures["memory_limit_bytes"] = hardware.memory_bytes
        figures["fits"] = figures.get("compiled_bytes_per_device", plan.bytes_per_device) <= limit
        figures |= {"host_limit_bytes": hardware.host_bytes, "fits_host": fits_host(chosen, hardware)}
        best = best if best and best.bytes_per_device <= limit else None
        figures["suggested"] = best and _flags(whole, stage, best)
        figures["suggested_step_seconds"] = best and best.seconds(rates)
    return figures
