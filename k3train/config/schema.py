"""The whole config, and the rules that span its sections."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.data import DataConfig
from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.fields import key
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.qat import QatConfig, mx_problems
from k3train.config.run import CheckpointConfig, EvalConfig, MonitorConfig, RecoveryConfig, TrainConfig


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that defines a run."""

    objective: Literal["pretrain"] = key("pretrain", "What is minimised.")
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    qat: QatConfig = QatConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    monitor: MonitorConfig = MonitorConfig()

    def problems(self) -> Iterator[str]:
        mesh, train, model = self.mesh, self.train, self.model
        factors = {
            "mesh.replica": mesh.replica,
            "mesh.data": mesh.data or 1,
            "mesh.expert": mesh.expert,
            "train.microbatches": train.microbatches,
        }
        if train.batch_size % (mesh.replica * (mesh.data or 1) * mesh.expert * train.microbatches):
            product = " x ".join(f"{name} ({size})" for name, size in factors.items() if size > 1)
            yield f"train.batch_size: {train.batch_size} must be a multiple of {product}"
        if train.seq_len % mesh.context:
            yield f"mesh.context: {mesh.context} must divide train.seq_len ({train.seq_len})"
        elif mesh.context > 1 and train.seq_len // mesh.context < model.short_conv_kernel_size - 1:
            yield (
                f"mesh.context: {mesh.context} cuts train.seq_len ({train.seq_len}) into pieces shorter than "
                f"the convolution's reach ({model.short_conv_kernel_size - 1} tokens)"
            )
        if not model.layers_of("mla") and self.optimizer.qk_clip not in (None, OptimizerConfig.qk_clip):
            yield "optimizer.qk_clip: has no effect when model.full_attn_layers is empty"
        if not model.layers_of("moe") and self.optimizer.balance_bins != OptimizerConfig.balance_bins:
            yield "optimizer.balance_bins: has no effect when model.first_k_dense_replace leaves no experts"
        if self.compute.kda == "reference" and mesh.context > 1:
            yield "compute.kda: reference has no summary to pass on, so it needs mesh.context to be 1"
        yield from mesh.problems_with(model)
        if self.qat.start_step is not None:
            yield from mx_problems(model)
            if self.qat.start_step > train.steps:
                yield f"qat.start_step: {self.qat.start_step} is past train.steps ({train.steps})"
