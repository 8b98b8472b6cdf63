"""Runs one part in this process: python -m acceptance.worker MODULE JOB RESULT"""

import importlib
import json
import pathlib
import sys
import traceback

from acceptance.job import Failed, Figures, Job
from k3train.console import show_logs
from k3train.errors import K3Error


def main(module: str, job: str, result: str) -> None:
    show_logs()
    figures: Figures = {}
    problems: list[str] = []
    try:
        for problem in importlib.import_module(module).run(Job(**json.loads(job)), figures):
            problems.append(problem)
    except (Failed, K3Error) as error:
        problems.append(str(error))
    except Exception as error:  # The figures so far are still wanted.
        traceback.print_exc()
        problems.append(f"{type(error).__name__}: {str(error).strip()[:500]}")
    pathlib.Path(result).write_text(json.dumps({"problems": problems, "figures": figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
