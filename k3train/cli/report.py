"""Plot one run or several on one HTML page that needs no network."""

import argparse
import logging
import os
from typing import TYPE_CHECKING

from k3train.errors import InputError

if TYPE_CHECKING:
    from etils import epath

EXAMPLE = "k3train report runs/muon runs/adamw --out compare.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workdirs", nargs="+", metavar="W", help="workdirs, of runs that have finished or are still going")
    add("--out", default="report.html", metavar="FILE", help="the page to write (default: report.html)")


def _may_replace(path: "epath.Path") -> bool:
    from k3train.storage import is_dir

    if is_dir(path) or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    with path.open("rb") as file:
        start = file.read(200)
    return not start or b'content="k3train report"' in start


def run(args: argparse.Namespace) -> None:
    from k3train.report.page import render
    from k3train.report.runs import read_runs
    from k3train.storage import as_path, exists, fault, write_atomically

    out = as_path(args.out)
    try:
        if exists(out) and not _may_replace(out):
            raise InputError(f"--out: {args.out} exists and is not an earlier report. Name another file.")
        # A folder's name need not be valid Unicode.
        write_atomically(out, render(read_runs(args.workdirs)).encode(errors="backslashreplace"))
    except OSError as error:
        unwritable = InputError(f"--out: {args.out} cannot be written: {error.strerror or error}.")
        raise fault(out, error) or unwritable from error
    logging.getLogger("k3train").info("Wrote %s.", args.out)
