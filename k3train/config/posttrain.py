"""The `rl`, `distill`, `dpo` and `draft` sections. Moonshot published values only for the last."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.fields import key, required

Effort = Literal["low", "medium", "high", "max"]


@dataclasses.dataclass(frozen=True)
class RlConfig:
    """Rollouts and the policy objective, for `objective: rl` and `distill`. A response takes one row."""

    environment: str | None = key(
        None, "For `rl`: a shipped environment's name, a Python file, or a folder of `synthesize`."
    )
    harness: tuple[str, ...] = key(
        (),
        "Shipped harnesses or YAML files, of which each group draws one. Unset: `direct`, `terminal` and "
        "`delegating` for a world, and none for a plain environment.",
    )
    sandbox: Literal["bubblewrap", "e2b"] = key("bubblewrap", "Where the code that the model writes runs.")
    images: bool = key(False, "The model is shown images. Its tower then trains, and a batch holds pixels.")
    group_size: int = key(8, "Responses to each prompt. It divides `train.batch_size`.", least=1)
    max_tokens: int | None = key(
        None, "Most tokens sampled for a response. Unset: what `train.seq_len` leaves.", least=1
    )
    max_turns: int = key(8, "Most replies in a response, unless its world has `MAX_TURNS`.", least=1)
    thinking: bool = key(True, "False: instruct mode, whose replies have no `think` element.")
    finish_fraction: float = key(
        1.0,
        "The share of the prompts in flight that a step waits for and trains on. Below 1, the others' "
        "rollouts pause, and resume under the next weights.",
        above=0,
        most=1,
    )
    ratio_low: float = key(
        0.5, "A token whose probability ratio is below this gets no policy gradient.", above=0, below=1
    )
    ratio_high: float = key(2.0, "The same, above.", above=1)
    ratio_penalty: float = key(0.01, "Weight of the squared log-ratio.", least=0)
    budget: float | None = key(
        None,
        "A response longer than this multiple of its problem's usual length gets -1. Unset: none.",
        above=0,
    )
    budget_start: float | None = key(
        None, "`budget` at the start, from which it is annealed linearly over `anneal_steps`.", above=0
    )
    anneal_steps: int | None = key(None, "Unset: half of the run.", least=1)
    verbosity: float | None = key(
        2.0,
        "With a judge, a response longer than this multiple of the usual loses; None for no limit.",
        above=0,
    )
    reference: str | None = key(
        None, "The SFT model, whose responses give each problem's usual length. Unset: `--init-from`."
    )
    reference_samples: int = key(4, "Its responses to each problem.", least=1)
    timeout: float = key(30.0, "Seconds that a tool, verifier or judge may take.", above=0)
    workers: int = key(2, "Processes that run those.", least=1)
    tool_steps: int = key(
        24,
        "Decoding steps that go on before a tool's result is waited for. Raise it for slow tools.",
        least=0,
    )
    rows: int | None = key(None, "Rollouts that decode together. Unset: `train.batch_size`.", least=1)
    cache_block: int = key(
        64, "Tokens in a hash block of the prefix cache, and in a chunk of prefill.", least=1
    )
    cache_blocks: int = key(
        256,
        "The prefix cache has room for this many blocks, each with a KDA checkpoint; 0 turns it off.",
        least=0,
    )
    host_cache_gib: float = key(0.0, "Host memory for the prefixes that each device evicts.", least=0)
    optimizer_folder: str | None = key(
        None,
        "A folder on each host's own disk, where the optimiser's state waits during rollouts. The host "
        "memory that this frees is added to `host_cache_gib`.",
    )

    def budget_at(self, step: int, steps: int) -> float | None:
        if self.budget is None or self.budget_start is None:
            return self.budget
        done = min(1, step / (self.anneal_steps or max(1, steps // 2)))
        return self.budget_start + (self.budget - self.budget_start) * done

    def problems(self) -> Iterator[str]:
        if self.host_cache_gib and not self.cache_blocks:
            yield "rl.host_cache_gib: has no effect when rl.cache_blocks is 0"
        if "://" in (self.optimizer_folder or ""):
            yield "rl.optimizer_folder: must be a local folder"
        if self.budget_start and not self.budget:
            yield "rl.budget_start: has no effect without rl.budget"
        if self.anneal_steps and not self.budget_start:
            yield "rl.anneal_steps: has no effect without rl.budget_start"


@dataclasses.dataclass(frozen=True)
class TeacherConfig:
    """The expert for one domain and effort. Prompts are drawn for each teacher in turn."""

    path: str = required("A workdir, one of its steps or a Hugging Face directory.")
    environment: str = required("As `rl.environment`.")
    effort: Effort | None = key(None, "Told to the student, and not to the teacher.")


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    """Multi-teacher on-policy distillation, for `objective: distill`."""

    teachers: tuple[TeacherConfig, ...] = key((), "One at a time is on the devices.")
    reward_limit: float = key(5.0, "The log-ratio of teacher to student is clipped to this size.", above=0)
    keep_on_host: bool = key(True, "Teachers wait in host memory. False: each is read again for every step.")


@dataclasses.dataclass(frozen=True)
class DpoConfig:
    """Direct preference optimisation, for `objective: dpo`. The reference is the model of `--init-from`."""

    beta: float = key(0.1, "Scales the log-ratios. More keeps the model nearer to the reference.", above=0)


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    """The EAGLE-3 fine-tune of the MTP layer, for `objective: draft`."""

    unroll: int = key(7, "Draft steps that are trained at each position.", least=1)
