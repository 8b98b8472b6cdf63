"""What a sub-layer of your own is made of. `docs/extending.md` shows how."""

from k3train.core.params import ParamSpec, matrix, param, vector
from k3train.core.stats import Loss, Max, Sum
from k3train.model.kda import KDA
from k3train.model.mla import MLA
from k3train.model.moe import Dense, MoE
from k3train.model.sublayer import Cache, Sublayer, TokenwiseSublayer
from k3train.ops.elementwise import rms_norm
from k3train.ops.matmul import einsum, project
from k3train.parallel.context import whole_row

__all__ = ["Sublayer", "TokenwiseSublayer", "Cache", "KDA", "MLA", "MoE", "Dense"]
__all__ += ["ParamSpec", "matrix", "param", "vector", "Loss", "Max", "Sum"]
__all__ += ["einsum", "project", "rms_norm", "whole_row"]
