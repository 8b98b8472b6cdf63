"""Filters and deduplicates documents before they are tokenised.

The documents are first cut into parts. Each stage then turns one folder of parts into the next, a part to
a process, and records every finished task, so that a restart repeats none.
"""

import dataclasses
import hashlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

from etils import epath
from rich.progress import track

from k3train import storage
from k3train.console import console
from k3train.data.formats.documents import Cursor, read_documents
from k3train.data.formats.files import InputFile, find_files
from k3train.data.prepare.curation_plan import MINHASH_BUCKETS, Curation, WorkUnit, as_line, part_path
from k3train.data.threads import usable_cores
from k3train.errors import InputError

PART_CHARACTERS = 2**21
# Deduplication opens a file of every part at once, so parts grow with the input.
_PARTS = 128


class Curated(NamedTuple):
    files: list[InputFile]  # JSON Lines, with the field "text"
    cursor: Cursor  # the counts of the original input
    stages: list[dict[str, Any]]  # how many documents each stage saw and removed


def _partition(
    files: Sequence[InputFile], text_field: str, skip_bad: bool, folder: epath.Path
) -> dict[str, Any]:
    record = folder / "progress.json"
    state: dict[str, Any] = {"parts": 0, "cursor": {}, "done": False}
    if storage.exists(record):
        state = json.loads(record.read_bytes())
    if state["done"]:
        return state
    limit = max(PART_CHARACTERS, sum(file.size for file in files) // _PARTS)
    batches = read_documents(files, text_field, skip_bad=skip_bad, start=Cursor(**state["cursor"]))
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    for first in batches:
        size = 0
        with part_path(folder, state["parts"]).open("wb") as part:
            for batch in itertools.chain([first], batches):
                part.write(lines := b"".join(map(as_line, batch.texts)))
                if (size := size + len(lines)) >= limit:
                    break
        state |= {"parts": state["parts"] + 1, "cursor": dataclasses.asdict(batch.cursor)}
        storage.write_atomically(record, json.dumps(state))
    storage.write_atomically(record, json.dumps(state | {"done": True}))
    return state


def _start_worker() -> None:
    os.environ["TQDM_DISABLE"] = "1"
    parent = multiprocessing.parent_process()
    assert parent is not None

    def leave_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _run(unit: WorkUnit) -> dict[str, int]:
    record = storage.as_path(unit.folder) / "done" / f"{unit.step}-{unit.rank}.json"
    if not storage.exists(record):
        from k3train.data.prepare.curation_steps import run_step

        storage.write_atomically(record, json.dumps(run_step(unit)))
    return json.loads(record.read_bytes())


def _steps(stage: str, parts: int) -> Iterator[tuple[str, int]]:
    if stage == "exact":
        yield from (("sign", parts), ("match", 1))
    elif stage == "minhash":
        yield from (("sign", parts), ("match", MINHASH_BUCKETS), ("cluster", 1))
    yield "filter", parts


def check_installed() -> None:
    if not all(importlib.util.find_spec(name) for name in ("datatrove", "regex", "xxhash")):
        raise InputError("Curation needs the curate extra: pip install 'k3train[curate]'")


def curate(
    curation: Curation, files: Sequence[InputFile], text_field: str, skip_bad: bool, work: epath.Path
) -> Curated:
    source = work / "input"
    with console.status("Reading"):
        partitioned = _partition(files, text_field, skip_bad, source)
    table = []
    # Forking is unsafe once TensorStore or a tokenizer has started threads.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(usable_cores(), partitioned["parts"]), context, _start_worker)
    try:
        for stage in curation.identity()["stages"]:
            folder = work / stage
            if stage == "classifier":  # A corrected one reuses the stages before it, and none of its own.
                folder /= hashlib.sha256(json.dumps(curation.identity()).encode()).hexdigest()[:16]
            for step, ranks in _steps(stage, partitioned["parts"]):
                units = [
                    WorkUnit(curation, stage, step, i, ranks, str(source), str(folder)) for i in range(ranks)
                ]
                finished = as_completed([pool.submit(_run, unit) for unit in units])
                bar = track(
                    finished,
                    f"{stage}: {step}",
                    ranks,
                    console=console,
                    transient=True,
                    disable=not console.is_terminal,
                )
                counts = [future.result() for future in bar]
            table.append(
                {"stage": stage} | {key: sum(c[key] for c in counts) for key in ("documents", "removed")}
            )
            if storage.exists(source / "parts"):
                (source / "parts").rmtree()
            source = folder
    finally:
        pool.shutdown(cancel_futures=True)
    return Curated(find_files([str(source / "parts")]), Cursor(**partitioned["cursor"]), table)
