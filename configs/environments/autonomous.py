"""Writing a program for a hidden verifier. `autonomous:LEVEL` takes one of its three levels."""

from k3train.agents.families import autonomous

WORLD, problems, MAX_TURNS = autonomous.Project, autonomous.problems, autonomous.MAX_TURNS
