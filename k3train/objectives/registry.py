"""From a config to its objective."""

from k3train.config.schema import Config
from k3train.objectives.base import Objective
from k3train.objectives.draft import Draft
from k3train.objectives.pretrain import NextToken
from k3train.objectives.rl.policy import Policy


def objective_for(config: Config) -> Objective:
    if config.samples:
        limit = config.distill.reward_limit if config.objective == "distill" else None
        return Policy(config.rl, config.model.vocab_size, limit)
    if config.objective == "draft":
        return Draft(config)
    return NextToken(config.train.mtp_weight * config.model.mtp_layers)
