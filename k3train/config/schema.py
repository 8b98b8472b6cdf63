"""The whole config, and the rules that span its sections."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from k3train.config.cluster import ClusterConfig
from k3train.config.code import FORM, Options, absolute, is_code
from k3train.config.curriculum import (
    CooldownConfig,
    Span,
    StageConfig,
    length_problems,
    plan_spans,
    tokens_through,
    with_cooldown,
)
from k3train.config.data import DataConfig
from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.fields import key
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.posttrain import DistillConfig, DpoConfig, DraftConfig, RlConfig
from k3train.config.qat import QatConfig, mx_problems
from k3train.config.run import CheckpointConfig, EvalConfig, MonitorConfig, RecoveryConfig, TrainConfig
from k3train.config.tuning import LoraConfig, Tuning

OBJECTIVES = ("pretrain", "sft", "rl", "distill", "draft", "dpo")


def trains_on_chats(objective: str, format: str) -> bool:
    return objective in ("rl", "distill", "dpo") or format == "chat" or (objective, format) == ("sft", "auto")


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that defines a run."""

    objective: str = key(
        "pretrain", f"What is minimised: {', '.join(OBJECTIVES)}, or a `k3train.Objective` as {FORM}."
    )
    objective_options: Options = key(Options(), "Keyword arguments of an objective of your own.")
    stages: tuple[StageConfig, ...] = key((), "A curriculum: stages that differ in length, data or mesh.")
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    cooldown: CooldownConfig = CooldownConfig()
    qat: QatConfig = QatConfig()
    lora: LoraConfig = LoraConfig()
    rl: RlConfig = RlConfig()
    distill: DistillConfig = DistillConfig()
    dpo: DpoConfig = DpoConfig()
    draft: DraftConfig = DraftConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    monitor: MonitorConfig = MonitorConfig()

    @functools.cached_property
    def planned_spans(self) -> tuple[Span, ...]:
        """What the schedule is laid over."""
        return plan_spans(self.train, self.stages or [StageConfig()])

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        """What the run takes. With no `stages`, there is one."""
        return with_cooldown(self.planned_spans, self.cooldown)

    @property
    def steps(self) -> int:
        return self.spans[-1].last

    @property
    def last_step(self) -> int:
        return self.train.stop_step or self.steps

    @property
    def samples(self) -> bool:
        """Whether it trains on its own rollouts."""
        return self.objective in ("rl", "distill")

    @property
    def chats(self) -> bool:
        """Whether it trains on conversations, and so needs the chat tokens."""
        return trains_on_chats(self.objective, self.data.format)

    @property
    def reads_images(self) -> bool:
        """Whether the objective trains on the images of its data, if the model has a tower."""
        return self.rl.images if self.samples else self.objective not in ("dpo", "draft")

    @functools.cached_property
    def tuning(self) -> Tuning:
        lora = self.lora
        if lora.rank and lora.token_ids is None:  # A run has its tokenizer's. For sizes, any will do.
            lora = dataclasses.replace(lora, token_ids=tuple(range(4 * self.chats)))
        return Tuning.of(lora, self.train.freeze, self.qat)

    @property
    def user_code(self) -> list[str]:
        """All that the run imports."""
        return [*self.model.user_code, *filter(is_code, (self.objective, self.optimizer.name))]

    def resolved(self) -> "Config":
        return dataclasses.replace(self, objective=absolute(self.objective))

    def is_milestone(self, step: int) -> bool:
        """Whether its checkpoint is kept for good, as those at the end of a stage or of the run are."""
        every = self.checkpoint.milestone_every
        return any(step == span.last for span in self.spans) or (every > 0 and step % every == 0)

    def stage_of(self, step: int) -> int:
        """Counted from 0."""
        return sum(span.last < step for span in self.spans[:-1])

    def stage(self, index: int) -> "Config":
        """The config of a run that has this stage's shapes, data and mesh throughout."""
        stage = self.stages[index] if self.stages else StageConfig()
        own_data = dataclasses.replace(self.data, path=None, sources=stage.sources)
        return dataclasses.replace(
            self,
            stages=(),
            cooldown=CooldownConfig(),
            train=dataclasses.replace(stage.applied_to(self.train), steps=self.steps, tokens=None),
            data=own_data if stage.sources else self.data,
            mesh=stage.mesh or self.mesh,
            compute=stage.compute or self.compute,
        )

    def problems(self) -> Iterator[str]:
        yield from (length := list(length_problems(self.train, self.stages))) or self._step_problems()
        yield from self._model_problems()
        yield from self._objective_problems()
        if not self.stages:
            yield from self.layout_problems()
        for index in range(0 if length else len(self.stages)):
            stage = self.stage(index)
            own = stage.data.problems() if self.stages[index].sources else ()
            yield from (f"stages[{index}]: {problem}" for problem in (*stage.layout_problems(), *own))

    def _step_problems(self) -> Iterator[str]:
        start, stop, planned = self.cooldown.start_step, self.train.stop_step, self.planned_spans[-1].last
        cfg, total = self.optimizer, tokens_through(self.planned_spans, planned)
        if (cfg.warmup_tokens or 0) + (cfg.decay_tokens or 0) > total:
            name = "decay_tokens" if cfg.decay_tokens else "warmup_tokens"
            yield f"optimizer.{name}: the warm-up and the decay cover more than the run's {total:,} tokens"
        decays = cfg.schedule == "cosine" or cfg.decay_fraction or cfg.decay_tokens or self.cooldown.wanted
        if not decays and cfg.final_lr_fraction != OptimizerConfig.final_lr_fraction:
            yield "optimizer.final_lr_fraction: has no effect when optimizer.decay_fraction is 0"
        if start and start > planned:
            yield f"cooldown.start_step: {start} is past train.steps ({planned})"
        elif self.steps >= 2**31:
            name = "cooldown.steps" if self.cooldown.steps else "cooldown.tokens"
            yield f"{name}: ends at step {self.steps:,}, and a run must have fewer than 2**31"
        elif start and stop and stop <= start:
            yield f"train.stop_step: {stop} comes before the cooldown. Set it to None."
        elif start or not self.cooldown.wanted:  # Else the length waits for `--branch-from`.
            end = "the cooldown's end" if start else "train.steps"
            for name, step in (("train.stop_step", stop), ("qat.start_step", self.qat.start_step)):
                if step and step > self.steps:
                    yield f"{name}: {step} is past {end} ({self.steps})"

    def _model_problems(self) -> Iterator[str]:
        model, optimizer = self.model, self.optimizer
        has_mla = model.layers_of("mla") or model.mtp_layers or model.sublayers
        if not has_mla and optimizer.qk_clip not in (None, OptimizerConfig.qk_clip):
            yield "optimizer.qk_clip: has no effect when model.full_attn_layers is empty"
        if (
            not (model.layers_of("moe") or model.sublayers)
            and optimizer.balance_bins != OptimizerConfig.balance_bins
        ):
            yield "optimizer.balance_bins: has no effect when model.first_k_dense_replace leaves no experts"
        if self.qat.start_step is not None:
            yield from mx_problems(model)
        if both := sorted(set(self.train.freeze) & set(self.lora.whole)):
            yield f"lora.whole: {both[0]} is also in train.freeze"

    def _objective_problems(self) -> Iterator[str]:
        objective, rl = self.objective, self.rl
        if objective not in OBJECTIVES and not is_code(objective):
            yield f"objective: must be {' or '.join(OBJECTIVES)}, or {FORM}, got {objective!r}"
        elif self.objective_options and not is_code(objective):
            yield f"objective_options: has no effect on the objective {objective}"
        for name, needed, given, only in (
            ("model.draft", objective == "draft", self.model.draft, "draft"),
            ("rl.environment", objective == "rl", rl.environment, "rl"),
            ("distill.teachers", objective == "distill", self.distill.teachers, "distill"),
        ):
            if needed != bool(given):
                yield f"{name}: {'must be set for' if needed else 'is only for'} the objective {only}"
        if self.train.epochs and (self.samples or self.stages):
            reason = (
                "a run with stages" if self.stages else f"the objective {objective}, which makes its data"
            )
            yield f"train.epochs: has no meaning for {reason}. Give train.steps."
        if objective == "dpo" and self.data.format == "text":
            yield "data.format: the objective dpo reads preference pairs, not text"
        for name, is_set in {"rl.budget": rl.budget, "rl.images": rl.images}.items():
            if is_set and objective != "rl":
                yield f"{name}: is only for the objective rl"
        if not self.samples:
            return
        unused = {"stages": self.stages, "data.path": self.data.path, "data.sources": self.data.sources}
        for name, value in (unused | {"data.validation": self.data.validation}).items():
            if value:
                yield f"{name}: has no effect on the objective {objective}, which makes its own data"
        if self.train.batch_size % rl.group_size:
            yield f"rl.group_size: {rl.group_size} must divide train.batch_size ({self.train.batch_size})"
        if objective == "rl" and rl.group_size == 1:
            yield "rl.group_size: a lone response has no advantage over its group. Make it at least 2."

    def layout_problems(self) -> Iterator[str]:
        """Those of the batch and the mesh, for a config with no stages."""
        mesh, train, model = self.mesh, self.train, self.model
        if train.batch_tokens and train.batch_tokens % train.seq_len:
            power = 2 ** round(math.log2(train.batch_tokens / train.seq_len))
            near = sorted({train.batch_size, train.batch_size + 1, max(1, power)})
            yield (
                f"train.batch_tokens: {train.batch_tokens} must be a multiple of train.seq_len "
                f"({train.seq_len}), such as {' or '.join(str(rows * train.seq_len) for rows in near)}"
            )
            return
        if train.batch_size * train.seq_len >= 2**31:
            yield "train.batch_size: times train.seq_len it must stay below 2**31, as a step counts in int32"
        factors = {
            "mesh.replica": mesh.replica,
            "mesh.data": mesh.data or 1,
            "mesh.expert": mesh.expert,
            "train.microbatches": train.microbatches,
        }
        if train.batch_size % math.prod(factors.values()):
            product = " x ".join(f"{name} ({size})" for name, size in factors.items() if size > 1)
            rows = f"train.batch_tokens: makes {train.batch_size} rows, which" if train.batch_tokens else None
            yield f"{rows or f'train.batch_size: {train.batch_size}'} must be a multiple of {product}"
        if train.seq_len % mesh.context:
            yield f"mesh.context: {mesh.context} must divide train.seq_len ({train.seq_len})"
        elif mesh.context > 1 and train.seq_len // mesh.context < model.short_conv_kernel_size - 1:
            yield (
                f"mesh.context: {mesh.context} cuts train.seq_len ({train.seq_len}) into pieces shorter than "
                f"the convolution's reach ({model.short_conv_kernel_size - 1} tokens)"
            )
        if self.compute.kda == "reference" and mesh.context > 1:
            yield "compute.kda: reference has no summary to pass on, so it needs mesh.context to be 1"
        yield from mesh.problems_with(model)
