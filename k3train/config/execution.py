"""The `mesh` and `compute` sections: where and how the step runs. Both may change when a run resumes."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.fields import key
from k3train.config.model import ModelConfig

Impl = Literal["auto", "xla", "triton", "triton:2", "triton:3", "pallas", "pallas_interpret"]


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """How the devices divide the work. The five sizes multiply to the number of devices."""

    replica: int = key(1, "Whole copies of the state, for slices joined by slow links.", least=1)
    stage: int = key(1, "Pipeline stages.", least=1)
    data: int | None = key(None, "Fully sharded data parallelism. Unset: all remaining devices.", least=1)
    expert: int = key(1, "Ranks that share out the routed experts. They also hold different rows.", least=1)
    context: int = key(1, "Pieces that each row is cut into.", least=1)
    domain: int | None = key(
        None, "Devices that share fast links, such as a host's GPUs. Unset: as the devices say.", least=1
    )
    dispatch: Literal["auto", "moonep", "gather", "plain"] = key(
        "auto",
        "How tokens reach their experts. `auto`: `gather` across domains. Within one, `moonep`, or on GPUs "
        "whichever `plan` finds faster.",
    )
    loans: int = key(1, "Under `gather`, how many of its busiest experts a rank lends its domain.", least=0)
    keep_weights: bool | None = key(
        None, "Gather all weights once a step and keep them, not a layer at a time. Unset: if they fit."
    )
    gradient_dtype: Literal["auto", "float32"] = key(
        "auto",
        "The type in which gradients travel, or on one device leave the routed experts. `auto`: the compute "
        "type. They are summed in float32.",
    )
    interleave: int = key(
        1, "Separate runs of layers that each stage holds. More shrinks the bubble.", least=1
    )
    in_flight: int | None = key(
        None,
        "Most microbatches that share a layer's gathered weights, or the pipeline; fewer save memory. Unset: "
        "all, or with no pipeline as many as fit.",
        least=1,
    )

    def problems(self) -> Iterator[str]:
        if self.in_flight is not None and self.in_flight % self.stage:
            yield f"mesh.in_flight: {self.in_flight} must be a multiple of mesh.stage ({self.stage})"
        if self.interleave > 1 and self.stage == 1:
            yield "mesh.interleave: has no effect unless mesh.stage is above 1"

    def problems_with(self, model: ModelConfig) -> Iterator[str]:
        if model.num_experts % self.expert:
            yield f"mesh.expert: {self.expert} must divide model.num_experts ({model.num_experts})"
        layers = model.num_hidden_layers - model.first_k_dense_replace or model.num_hidden_layers
        if self.stage > 1 and self.stage * self.interleave > layers:
            yield (
                f"mesh.stage: {self.stage} x mesh.interleave ({self.interleave}) is more than the {layers} "
                "layers to share out (model.num_hidden_layers, less the leading dense ones)"
            )


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """Precision, and trades between speed and memory."""

    dtype: Literal["auto", "float32", "bfloat16"] = key(
        "auto",
        "Type of activations and matmuls; weights stay float32. `auto`: float32 on CPU, else bfloat16.",
    )
    remat: Literal["auto", "none", "matmuls", "selective", "full"] = key(
        "auto",
        "What a sub-layer recomputes in the backward pass: nothing; all but its projections; all but "
        "attention's and the routed experts' outputs; or all. `auto`: `selective` if that fits, else `full`.",
    )
    kda: Literal["reference", Impl] = key(
        "auto",
        "KDA's backend. `auto` tries an accelerator's kernel against `xla`, and keeps the faster. "
        "`triton:N` is that kernel with smaller tiles.",
    )
    attention: Impl = key("auto", "MLA's backend.")
    experts: Impl = key("auto", "The backend of the routed experts' matmuls.")
    attn_res: Literal["auto", "xla", "triton"] = key("auto", "The backend of the mix over depth.")
    scan_layers: bool = key(
        True, "Run repeated layers in a loop, which compiles once. On CPU, unrolled is faster."
    )
    cpu_split: int = key(
        1,
        "On CPU, with no mesh and no `--cpu-devices`, training and `bench` share the rows among up to this "
        "many devices. XLA runs one device's small operations on one core.",
        least=1,
    )
    saved_activations: Literal["exact", "fp8"] = key(
        "exact", "`fp8` halves each sub-layer's saved input. The loss is unchanged; gradients are not exact."
    )
    offload_activations: bool = key(False, "Keep what the layers save in host memory.")
    offload_optimizer: bool = key(False, "Keep the optimiser's state in host memory between updates.")

    def problems(self) -> Iterator[str]:
        needs = f"needs compute.remat to be full or selective, not {self.remat}"
        if self.remat in ("none", "matmuls") and self.saved_activations == "fp8":
            yield f"compute.saved_activations: fp8 {needs}"
        if self.remat in ("none", "matmuls") and self.offload_activations:
            yield f"compute.offload_activations: {needs}"
