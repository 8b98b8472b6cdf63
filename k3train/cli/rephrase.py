"""Rephrase documents in varied styles, and keep what is faithful to its source.

Reads what `prepare` reads, and makes a source for it. If it is stopped, the same command goes on, and pays
for no reply twice.
"""

import argparse

from k3train.cli import arguments, synthesis_jobs
from k3train.cli.synthesis_jobs import endpoint, given, within

EXAMPLE = (
    "k3train rephrase notes/ --out rephrased --endpoint http://127.0.0.1:8000/v1 --model chat --variants 3"
)


def _checks(text: str) -> tuple[str, ...]:
    return tuple(sorted({name.strip() for name in text.split(",")}))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hf://datasets/OWNER/NAME")
    add("--variants", type=arguments.positive, metavar="N", help="rephrasings of each document (default: 1)")
    add("--styles", metavar="FILE", help="YAML, with styles and perspectives in place of ours")
    add("--chunk", type=within(100, 10**6, int), metavar="N", help="most characters at once (default: 1500)")
    synthesis_jobs.add_arguments(parser, judge="also has this model check each chunk that passes")
    add = parser.add_argument_group("the fidelity check").add_argument
    add("--nli-model", metavar="NAME", help="on the hub, or a folder (default: a DeBERTa-v3, for English)")
    add("--min-entailment", type=within(0, 1), metavar="P", help="of each sentence, both ways (default: 0.1)")
    add(
        "--skip-checks",
        dest="skip",
        type=_checks,
        metavar="LIST",
        help="of copy,numbers,names,formulas,entailment",
    )


def run(args: argparse.Namespace) -> None:
    from k3train.synthesis import Fidelity, Rephrase

    job = given(
        Rephrase, args, endpoint=endpoint(args), judge=endpoint(args, "judge"), fidelity=given(Fidelity, args)
    )
    synthesis_jobs.run(
        job, args, "{documents:,} documents read, {kept:,} records kept and {rejected:,} rejected"
    )
