"""The fidelity check on real text: python scripts/fidelity dev|test [NLI_MODEL]

It needs Debian's dict-foldoc and dict-elements. For each passage, pairs.jsonl has a rephrasing and one error
to plant in it. A model wrote and labelled both, without seeing the check. Thresholds are set on `dev` alone.
"""

import collections
import json
import pathlib
import sys
import time

from passages import passages

from k3train.synthesis.fidelity import Checker, Fidelity
from k3train.synthesis.journal import Reply


def main(split: str, *model: str) -> None:
    check, start = Checker(Fidelity(*model)), time.perf_counter()
    found = collections.defaultdict(collections.Counter)
    for pair in map(json.loads, pathlib.Path(__file__).with_name("pairs.jsonl").read_text().splitlines()):
        texts = {"none": pair["faithful"], pair["error"]: pair["faithful"].replace(pair["old"], pair["new"])}
        for error, text in texts.items() if pair["split"] == split else ():
            rejection = check(passages(pair["dictionary"])[pair["word"]], Reply(text, "stop"))
            found[error][rejection.reason if rejection else "kept"] += 1
    for error, counts in found.items():
        print(f"Error {error}: {dict(counts.most_common())}")
    good, bad = found.pop("none"), sum(found.values(), collections.Counter())
    print(f"Kept {good['kept']} of {good.total()} faithful ones.")
    print(f"Rejected {bad.total() - bad['kept']} of {bad.total()} flawed ones.")
    print(f"{(time.perf_counter() - start) / (good.total() + bad.total()):.2f} s a pair.")


if __name__ == "__main__":
    main(*sys.argv[1:])
