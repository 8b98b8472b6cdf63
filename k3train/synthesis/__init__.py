"""Synthetic data from a model at an endpoint: rephrased documents, and tasks from a graph of concepts."""

from k3train.synthesis.fidelity import Fidelity
from k3train.synthesis.jobs import Endpoint
from k3train.synthesis.rephrase import Rephrase
from k3train.synthesis.synthesize import Synthesize

__all__ = ["Endpoint", "Fidelity", "Rephrase", "Synthesize"]
