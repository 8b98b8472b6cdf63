"""Rephrases documents chunk by chunk, checks each chunk against its source, and keeps what passes."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from k3train import storage
from k3train.console import log
from k3train.data.formats.documents import ORIGINAL_HASH, Cursor, read_documents
from k3train.data.formats.files import InputFile
from k3train.data.formats.splits import TRAIN, VALIDATION, find_splits
from k3train.errors import InputError
from k3train.synthesis.client import Client, OverBudget
from k3train.synthesis.fidelity import REASONS, Checker, Fidelity, Rejection, without_preamble
from k3train.synthesis.jobs import Job, progress_bar, require
from k3train.synthesis.journal import Journal, Record, Reply, claim
from k3train.synthesis.sending import BYTES_A_TOKEN, NoReply
from k3train.synthesis.styles import Style, Styles, judge_prompt
from k3train.synthesis.text import passages

VERSION = 1
# So that the folder itself can be given to `prepare`, which then reads no reject.
_CARD = """---
configs:
- config_name: default
  data_dir: data
---
Made by `k3train rephrase`. `data/` has the rephrasings, and `rejected/` those that failed a check.
"""


class _Item(NamedTuple):
    """One variant of one document."""

    id: str
    sources: list[str]
    """The document's chunks."""
    about: dict[str, Any]
    split: str
    style: Style
    progress: float
    """The share of the input's bytes that are read by then."""


class _Piece(NamedTuple):
    source: str
    text: str
    rejection: Rejection | None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rephrase(Job):
    inputs: Sequence[str]
    variants: int = 1
    styles: str | None = None
    """A YAML file."""
    chunk: int = 1500
    """In characters."""
    fidelity: Fidelity = Fidelity()

    def _files(self) -> dict[str, list[InputFile]]:
        found = find_splits(self.inputs, outside=os.path.expanduser(self.out))
        return {VALIDATION: found.validation, TRAIN: found.train}

    def _items(
        self, files: dict[str, list[InputFile]], shard: int, shards: int, counts: dict
    ) -> Iterator[_Item]:
        """A shard has the documents that their hashes give it, so duplicates meet."""
        styles, total, before = (
            Styles(self.styles),
            sum(x.size for own in files.values() for x in own) or 1,
            0,
        )
        for split, own in files.items():
            cursor, read = Cursor(), 0
            for batch in read_documents(own, self.text_field, skip_bad=self.skip_bad):
                for at, (text, origin) in enumerate(zip(batch.texts, batch.origins, strict=True), 1):
                    if int((digest := _digest(text))[-8:], 16) % shards != shard:
                        continue
                    counts["documents"] += 1
                    sources = passages(text, self.chunk)
                    about = {"original": origin.where, ORIGINAL_HASH: getattr(text, "original", digest)}
                    done = (before + read + (batch.bytes_read - read) * at / len(batch.texts)) / total
                    for variant in range(self.variants):
                        style, name = styles.draw(digest, variant), f"{split} {digest[:32]} {variant}"
                        yield _Item(name, sources, about | {"variant": variant}, split, style, done)
                cursor, read = batch.cursor, batch.bytes_read
            before, counts["skipped"] = before + read, counts["skipped"] + cursor.skipped

    def estimate(self) -> dict[str, int]:
        counts = collections.Counter(documents=0, requests=0, prompt_tokens=0, reply_tokens=0)
        for item in self._items(self._files(), 0, 1, counts):
            for before, source in itertools.pairwise(["", *item.sources]):
                prompts = [
                    item.style.prompt(source, before),
                    *[judge_prompt(source, source)] * bool(self.judge),
                ]
                counts["requests"] += len(prompts)
                counts["prompt_tokens"] += len("".join(prompts).encode()) // BYTES_A_TOKEN
                counts["reply_tokens"] += len(source.encode()) // BYTES_A_TOKEN
        return dict(counts)

    def _judged(self, client: Client, source: str, text: str) -> Rejection | None:
        if not self.judge:
            return None
        said = client.ask(self.judge, judge_prompt(source, text), is_verdict=True)
        is_yes = said.ending != "error" and re.match(r"\W*yes\b", said.text, re.IGNORECASE)
        return None if is_yes else Rejection("error" if said.ending == "error" else "judge", said.text[:500])

    def _pieces(self, client: Client, check: Checker, item: _Item) -> Iterator[_Piece]:
        before = ""
        for at, source in enumerate(item.sources):
            # By name, as what came before may change when an earlier chunk is asked for again.
            name = f"{item.id.partition(' ')[2]} {at}"
            reply = client.ask(self.endpoint, item.style.prompt(source, before), name, name=name)
            text = re.sub(r"\A<text>\s*|\s*</text>\Z", "", without_preamble(source, reply.text))
            rejection = check(source, Reply(text, reply.ending)) or self._judged(client, source, text)
            yield _Piece(source, text, rejection)
            before = (text if text and reply.ending == "stop" else source)[-self.chunk :]

    def _records(self, item: _Item, pieces: list[_Piece], shard: int) -> Iterator[Record]:
        """Chunks that pass are joined, up to any that does not."""
        about = item.about | {"style": item.style.name, "perspective": item.style.perspective}
        about |= {"model": self.endpoint.model, "chunks": len(item.sources)}
        for passed, run in itertools.groupby(enumerate(pieces), lambda x: x[1].rejection is None):
            own = list(run)
            if passed:
                fields = {"text": "\n\n".join(x.text for _, x in own), **about}
                yield Record(_file(item.split, shard), fields | {"first": own[0][0], "last": own[-1][0]})
            for at, (source, text, rejection) in own:
                if rejection:
                    fields = {
                        **rejection._asdict(),
                        "reply": text,
                        "source": source,
                        **about,
                        "first": at,
                        "last": at,
                    }
                    yield Record(_file(None, shard), fields)

    def _claim(self, shards: int, has_validation: bool) -> Any:
        styles = Styles(self.styles)
        settings = {
            "--model": self.endpoint.model,
            "--styles": _digest(json.dumps([styles.styles, styles.perspectives], sort_keys=True))[:16],
            "--chunk": self.chunk,
            "--temperature": self.temperature,
            "--seed": self.seed,
            "shards": shards,
            # With one, nothing is held out by its hash.
            "the input has a validation split": has_validation,
        }
        root = claim(self.out, "rephrase.json", VERSION, settings)
        storage.write_atomically(storage.as_path(root / "README.md"), _CARD)
        return root

    def _do(self, client: Client, journal: Journal, check: Checker, shard: int, item: _Item) -> None:
        stamp, pieces = (
            repr((self.fidelity, self.judge and self.judge.model, self.max_tokens)),
            list[_Piece](),
        )
        if (earlier := journal.stamp(item.id)) == stamp:
            return
        try:
            for piece in self._pieces(client, check, item):
                pieces.append(piece)
        except (NoReply, OverBudget):
            if pieces and not earlier:  # The start of a long document can be used meanwhile.
                journal.finish(item.id, "", list(self._records(item, pieces, shard)))
            raise
        # What the endpoint turned down was not paid for, and the next run asks again.
        is_final = not any(x.rejection and x.rejection.reason == "error" for x in pieces)
        journal.finish(item.id, stamp * is_final, list(self._records(item, pieces, shard)))

    def run(self, shard: int = 0, shards: int = 1) -> dict[str, Any]:
        require("openai")
        files, counts, is_complete = self._files(), {"documents": 0, "skipped": 0}, True
        items = self._items(files, shard, shards, counts)
        # A wrong path, field or model is refused before the folder is made.
        first, check = list(itertools.islice(items, 1)), Checker(self.fidelity)
        if not first and shards == 1:
            raise InputError(f"{', '.join(self.inputs)} holds no text.")
        root, made = self._claim(shards, bool(files[VALIDATION])), [_file(x, shard) for x in (*files, None)]
        with contextlib.closing(Journal(root, f"{shard:05}", made)) as journal:
            client = Client(self, journal, self.budget and max(1, self.budget // shards))
            work = functools.partial(self._do, client, journal, check, shard)
            try:
                with progress_bar("Rephrasing", client) as show:
                    for item, _ in client.each(work, itertools.chain(first, items)):
                        show(item.progress)
            except OverBudget:
                log.warning("The budget is used up. To go on, run it again with a larger --budget.")
                is_complete = False
            finally:
                journal.overrule(TRAIN, VALIDATION)
                journal.publish()
            reasons = journal.reasons()
        client.refuse_unfinished()
        kept, removed = reasons.pop(None, 0), {name: reasons[name] for name in REASONS if name in reasons}
        figures = {"kept": kept, "rejected": sum(removed.values()), "removed": removed}
        return counts | figures | {"tokens": client.tokens, "complete": is_complete}


def _file(split: str | None, shard: int) -> str:
    return f"data/{split}-{shard:05}.jsonl" if split else f"rejected/{shard:05}.jsonl"
