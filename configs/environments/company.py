"""Office work over several days. `company:LEVEL` takes one of its three levels."""

from k3train.agents.families import company

WORLD, problems, MAX_TURNS = company.Company, company.problems, company.MAX_TURNS
