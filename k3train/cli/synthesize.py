"""Grow a graph of concepts from seeds, and write tasks from it that RL can train on.

DIR is then a value for rl.environment. If it is stopped, the same command goes on, and pays for no reply
twice. With a larger --concepts or --tasks, it adds to the same graph.
"""

import argparse

from k3train.cli import arguments, synthesis_jobs
from k3train.cli.synthesis_jobs import endpoint, given, within

EXAMPLE = "k3train synthesize --seeds topics.txt --out tasks --endpoint http://127.0.0.1:8000/v1 --model chat"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", required=True, metavar="FILE", help="text, with one concept a line")
    synthesis_jobs.add_arguments(
        parser, judge="says which concepts are one, and solves the tasks (default: --model)"
    )
    add, count = parser.add_argument_group("the graph").add_argument, arguments.positive
    add("--concepts", type=count, metavar="N", help="most in all (default: 200)")
    add("--depth", type=within(0, 100, int), metavar="N", help="most steps below a seed (default: 4)")
    add("--branches", type=count, metavar="N", help="most parts of a concept (default: 6)")
    add("--embedder", metavar="NAME", help="on the hub, or a folder (default: all-MiniLM-L6-v2)")
    add("--similarity", type=within(-1, 1), metavar="X", help="from which the judge is asked (default: 0.6)")
    add("--policy-model", metavar="NAME", help="is tried on the tasks so far; more is added where it fails")
    add("--policy-endpoint", metavar="URL", help="if it is not at --endpoint; any key is in POLICY_API_KEY")
    add = parser.add_argument_group("the tasks").add_argument
    add(
        "--tasks",
        type=within(0, kind=int),
        metavar="N",
        help="to draft in all; fewer are kept (default: 1000)",
    )
    add(
        "--coverage",
        choices=("concepts", "leaves", "seeds"),
        help="what gets equal shares (default: concepts)",
    )
    add(
        "--mixed",
        type=within(0, 1),
        metavar="P",
        help="the share that also draw on a neighbour (default: 0.3)",
    )
    add("--solutions", type=count, metavar="N", help="that must all confirm an answer (default: 1)")
    add("--documents", nargs="+", metavar="INPUT", help="write each task from a passage of these")


def run(args: argparse.Namespace) -> None:
    from k3train.synthesis import Synthesize

    ends = {"endpoint": endpoint(args), "judge": endpoint(args, "judge"), "policy": endpoint(args, "policy")}
    summary = "{tasks:,} distinct tasks on {covered:,} of {concepts:,} concepts"
    synthesis_jobs.run(given(Synthesize, args, **ends), args, summary)
