"""Plot one run or several on one HTML page that needs no network."""

import argparse

from k3train.console import log

EXAMPLE = "k3train report runs/muon runs/adamw --out compare.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workdirs", nargs="+", metavar="W", help="workdirs, of runs that have finished or are still going")
    add("--out", default="report.html", metavar="FILE", help="the page to write (default: report.html)")


def run(args: argparse.Namespace) -> None:
    from k3train.report.page import write_report

    write_report(args.workdirs, args.out)
    log.info("Wrote %s.", args.out)
