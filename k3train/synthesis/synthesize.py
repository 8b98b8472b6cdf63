"""From seed concepts to a graph, and from the graph to an environment of confirmed tasks."""

import collections
import contextlib
import dataclasses
import json
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from etils import epy

from k3train import storage
from k3train.console import log
from k3train.data.formats.decoding import as_text
from k3train.data.formats.readers import format_of, suffix_of
from k3train.data.formats.records import first_invalid
from k3train.data.formats.splits import find_splits
from k3train.errors import InputError
from k3train.objectives.rl import questions
from k3train.synthesis import drawing, grounding, growth, models, tasks
from k3train.synthesis.client import Client, OverBudget
from k3train.synthesis.graph import LONGEST_NAME, Graph, clean
from k3train.synthesis.jobs import Endpoint, Job, progress_bar, require
from k3train.synthesis.journal import Journal, Record, claim, write_lines
from k3train.synthesis.sending import BYTES_A_TOKEN

with epy.lazy_imports():
    import filelock

_MOST_SEED_CHARACTERS = 2**20
# Of each concept's tasks, how many the policy is tried on.
_TRIALS = 4
# For estimates: the tokens of a list of concepts, a question and a solution.
_LIST, _QUESTION, _SOLUTION = 60, 80, 300


def read_seeds(path: str) -> list[str]:
    """One a line. A line that starts with # is a comment."""
    if format_of(path) != "text" or suffix_of(path) in ("yaml", "yml"):
        raise InputError(f"--seeds: {path} must be plain text, with one concept a line.")
    try:
        with as_text(storage.as_path(path).open("rb")) as file:
            text = file.read(_MOST_SEED_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--seeds: {path} cannot be read: {storage.reason(error)}") from error
    if len(text) > _MOST_SEED_CHARACTERS or "\0" in text or first_invalid(text) is not None:
        raise InputError(
            f"--seeds: {path} must be UTF-8 text of at most {_MOST_SEED_CHARACTERS:,} characters."
        )
    lines = [re.sub(f"^{growth.BULLET}", "", clean(line)) for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if (len(line) > LONGEST_NAME and not line.startswith("#")) or line.startswith(('["', '{"')):
            raise InputError(
                f"{path}, line {number}: must be one concept, of at most {LONGEST_NAME} characters."
            )
    if not (seeds := [line for line in lines if any(map(str.isalnum, line)) and not line.startswith("#")]):
        raise InputError(f"--seeds: {path} names no concept.")
    return seeds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Synthesize(Job):
    """`concepts` and `tasks` are totals, so a later run with larger ones adds to the same folder."""

    seeds: str
    concepts: int = 200
    tasks: int = 1000
    depth: int = 4
    branches: int = 6
    coverage: str = "concepts"
    mixed: float = 0.3
    solutions: int = 1
    documents: Sequence[str] = ()
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    similarity: float = 0.6
    policy: Endpoint | None = None

    def key_variables(self) -> dict[str, str]:
        return ({self.policy.url: "POLICY_API_KEY"} if self.policy else {}) | super().key_variables()

    def _passages(self) -> dict[str, str]:
        if not self.documents:
            return {}
        return grounding.read_passages(find_splits(self.documents).train, self.text_field, self.skip_bad)

    def estimate(self) -> dict[str, int]:
        read_seeds(self.seeds)
        passage = grounding.CHARACTERS // BYTES_A_TOKEN * bool(self._passages())
        expand, same, draft = (
            len(x) // BYTES_A_TOKEN + 20 for x in (growth.EXPAND, growth.SAME, tasks.DRAFT)
        )
        kinds = [
            (self.concepts, expand, _LIST),
            (self.concepts * growth.CANDIDATES, same, 2),
            (self.tasks, draft + passage, _QUESTION),
            (self.tasks * self.solutions, _QUESTION + passage, _SOLUTION),
        ]
        totals = map(sum, zip(*((n, n * given, n * made) for n, given, made in kinds), strict=True))
        return dict(zip(("requests", "prompt_tokens", "reply_tokens"), totals, strict=True))

    def _try_policy(self, policy: Endpoint, root: pathlib.Path, graph: Graph, client: Client) -> None:
        """On the newest training tasks. Its weights may have changed since the graph was last added to."""
        by_concept, draw = collections.defaultdict[str, list](list), repr((self.concepts, self.tasks))
        if graph.net.graph.get("tried_for") == draw:
            return
        for task in questions.read_tasks(root):
            by_concept[task["concepts"][0]] += [task] * (questions.split_of(task) == "train")
        chosen = [task for own in by_concept.values() for task in own[-_TRIALS:]]
        for own in graph.nodes.values():
            own.update(tried=0, failed=0)
        with progress_bar("Trying the policy", client) as show:
            replies = client.each(lambda task: client.ask(policy, task["prompt"], draw), chosen)
            for done, (task, reply) in enumerate(replies, 1):
                own, is_tried = graph.nodes[task["concepts"][0]], reply.ending != "error"
                own["tried"] += is_tried
                own["failed"] += is_tried and not questions.is_right(reply.text, task["answer"])
                show(done / len(chosen))
        client.refuse_unfinished()
        graph.net.graph["tried_for"] = draw

    def _extend(
        self, root: pathlib.Path, client: Client, seeds: list[str], passages: dict, embed: Any
    ) -> None:
        """The graph and the plan."""
        graph, slots = Graph(root / "graph.graphml"), _slots(root)
        if slots and len(slots) >= self.tasks:
            log.info(
                f"{len(slots):,} drafts are planned already, on {len(graph):,} concepts. New seeds, "
                "documents, coverage or a policy count only for what a larger --tasks and --concepts add."
            )
        if self.policy and (len(graph) < self.concepts or len(slots) < self.tasks):
            self._try_policy(self.policy, root, graph, client)
        grower = growth.Growth(
            graph, client, self.endpoint, self.judge or self.endpoint, embed, self.similarity
        )
        with progress_bar("Growing the graph", client) as show:
            grower.plant(seeds)
            grower.grow(self.concepts, self.depth, self.branches, show)
        states = collections.Counter(own["state"] for own in graph.nodes.values())
        if states["unclear"] and not (states["expanded"] or states["atomic"]):
            raise InputError(
                f"{self.endpoint.model} gave no list of concepts. If it thinks, raise --max-tokens."
            )
        if states["unclear"]:
            log.warning(f"For {states['unclear']:,} concepts, no reply could be read as a list.")
        if new := list(tasks.plan(graph, slots, self.tasks, self.coverage, self.mixed, self.seed)):
            if passages:
                grounding.ground(new, slots, passages, embed)
            write_lines(root / "plan.jsonl", map(json.dumps, slots + new))

    def _write_tasks(
        self, root: pathlib.Path, journal: Journal, client: Client, shard: int, shards: int
    ) -> None:
        (kept, rejected), solver = _files(shard), self.judge or self.endpoint
        stamp = repr((solver.model, self.solutions, self.max_tokens))
        slots = [x for x in _slots(root)[shard::shards] if journal.stamp(f"{x['id']:09}") != stamp]

        def work(slot: tasks.Slot) -> None:
            task = tasks.write(client, self.endpoint, solver, self.solutions, slot)
            record = Record(rejected if "reason" in task else kept, task | {"solver": solver.model})
            journal.finish(f"{slot['id']:09}", stamp * (task.get("reason") != "error"), [record])

        try:
            with progress_bar("Writing tasks", client) as show:
                for done, _ in enumerate(client.each(work, slots), 1):
                    show(done / len(slots))
        finally:
            journal.publish()
        client.refuse_unfinished()

    def run(self, shard: int = 0, shards: int = 1) -> dict[str, Any]:
        """The first shard to come grows the graph, while the others wait. They then share the tasks."""
        require("openai", "networkx", "filelock")
        seeds, passages, embed = read_seeds(self.seeds), self._passages(), models.Embedder(self.embedder)
        root = claim(self.out, questions.MANIFEST, questions.VERSION, {"shards": shards})
        is_complete, spent, lock = True, 0, filelock.FileLock(root / ".lock")
        with contextlib.closing(Journal(root, f"{shard:05}", _files(shard))) as journal:
            try:
                with lock, contextlib.closing(Journal(root, "graph")) as shared:
                    client = Client(
                        self,
                        shared,
                        self.budget and max(1, self.budget - shards * sum(journal.tokens().values())),
                    )
                    try:
                        self._extend(root, client, seeds, passages, embed)
                    finally:
                        spent = client.tokens
                client = Client(self, journal, self.budget and max(1, (self.budget - spent) // shards))
                self._write_tasks(root, journal, client, shard, shards)
            except OverBudget:
                log.warning("The budget is used up. To go on, run it again with a larger --budget.")
                is_complete = False
            reasons, spent = journal.reasons(), spent + sum(journal.tokens().values())
        with lock:
            graph, made = Graph(root / "graph.graphml"), questions.read_tasks(root)
            counts = collections.Counter(task["concepts"][0] for task in made)
            storage.write_atomically(storage.as_path(root / "graph.svg"), drawing.draw(graph, counts))
        removed = {name: reasons[name] for name in tasks.REASONS if name in reasons}
        figures = {
            "concepts": len(graph),
            "covered": len(counts),
            "tasks": len(made),
            "kept": reasons.get(None, 0),
        }
        figures |= {"rejected": sum(removed.values()), "tokens": spent}
        return figures | {"removed": removed, "complete": is_complete}


def _files(shard: int) -> tuple[str, str]:
    return f"{questions.TASKS}/{shard:05}.jsonl", f"rejected/{shard:05}.jsonl"


def _slots(root: pathlib.Path) -> list[tasks.Slot]:
    return (
        list(questions.read_lines(path, id=int, concepts=list, path=list))
        if (path := root / "plan.jsonl").exists()
        else []
    )
