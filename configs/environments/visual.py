"""Reading a code from a picture that must first be mended. `visual:LEVEL` takes one of its three levels."""

from k3train.agents.families import visual

WORLD, problems, MAX_TURNS = visual.Puzzle, visual.problems, visual.MAX_TURNS
