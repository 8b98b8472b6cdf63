"""Fine-tuning on a solver's episodes, and then RL: python scripts/agent_study FOLDER [ARM...]

An arm is `one`, `varied` or `images`. Each has three seeds. If stopped, run it again.
"""

import contextlib
import io
import json
import pathlib
import sys
from typing import Any, NamedTuple

import tokenizers

import k3train
from k3train.cli.main import main
from k3train.tokenizers.base import ByteTokenizer

HERE, SEEDS, VOCABULARY = pathlib.Path(__file__).parent, (1, 2, 3), 768


class Arm(NamedTuple):
    world: str
    harnesses: tuple[str, ...]
    seq_len: int
    enough: float
    """The loss at which fine-tuning stops: about a nat an episode, so that RL has something left to teach."""


ARMS = {
    "one": Arm("boxes", ("direct",), 448, 0.008),
    "varied": Arm("boxes", ("direct", "terminal", "delegating"), 448, 0.008),
    "images": Arm("colours", ("plain",), 160, 0.024),
}


class Enough(Exception):
    """Stops a run, which saves first."""


def fine_tune(config: Any, workdir: pathlib.Path, enough: float) -> None:
    losses = []

    def watch(step: int, metrics: dict) -> None:
        losses.append(metrics["loss"])
        if len(losses) > 20 and sum(losses[-20:]) < 20 * enough:
            raise Enough

    with contextlib.suppress(Enough):
        k3train.train(config, workdir, callbacks=[watch])


def rollout(arm: Arm, harnesses: tuple[str, ...], *words: Any) -> float:
    chosen = [word for name in harnesses for word in ("--harness", name)]
    with contextlib.redirect_stdout(said := io.StringIO()):
        if main(["rollout", *map(str, words), "--environment", f"{HERE / arm.world}.py", *chosen, "--json"]):
            sys.exit(1)
    return json.loads(said.getvalue())["reward"]


def solved(folder: pathlib.Path, name: str) -> pathlib.Path:
    if not (path := folder / f"{name}.jsonl").with_suffix(".html").exists():
        path.unlink(missing_ok=True)
        rollout(ARMS[name], ARMS[name].harnesses, "--solver", "--out", path)
    return path


def write_tokenizer(path: pathlib.Path, files: list[pathlib.Path]) -> None:
    """Byte-level BPE whose words end only at spaces, so that declarations take few tokens."""
    markup = "message role assistant user system tool-declare response tools call argument string object"
    texts = [[*markup.split(), " role", " tool", " index", " key", " type", '="']] * 2000
    for record in (json.loads(line) for file in files for line in file.read_text().splitlines()):
        texts.append([json.dumps(record["tools"], separators=(",", ":")), *map(_text, record["messages"])])
    found = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytes_ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?\b[A-H]\b| ?[a-z]+\b|[^ ]+"), "isolated")
    found.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, bytes_])
    found.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(ByteTokenizer().specials),
        initial_alphabet=bytes_.alphabet(),
        show_progress=False,
    )
    found.train_from_iterator(texts, trainer)
    found.save(str(path))


def _text(message: dict) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    text = message["content"] if isinstance(message["content"], str) else ""
    return text + "".join(f"\n{word}" for call in calls for word in (call["name"], *call["arguments"]))


def train(folder: pathlib.Path, name: str, seed: int) -> dict[str, float]:
    arm, out = ARMS[name], folder / f"{name}-{seed}"
    sft, rl = k3train.get_config("sft"), k3train.get_config("rl")
    for config in (sft, rl):
        config.model.vocab_size, config.qat.start_step, config.eval.every = VOCABULARY, None, 0
        config.train.update(seed=seed, seq_len=arm.seq_len)
        if name == "images":
            config.model.vision = k3train.get_config("vision").model.vision
            config.model.vision.media_placeholder_token_id = list(ByteTokenizer().specials).index(
                "<|media_pad|>"
            )
    sft.data.update(path=str(solved(folder, name)), tokenizer=str(folder / "tokenizer.json"))
    sft.train.steps, sft.optimizer.peak_lr, rl.optimizer.peak_lr = 1500, 6e-3, 4e-4
    rl.rl.update(environment=f"{HERE / arm.world}.py", harness=arm.harnesses, images=name == "images")
    rl.rl.update(thinking=False, finish_fraction=1.0, cache_block=64, group_size=4)
    rl.train.update(steps=30, batch_size=64)
    if not (out / "rl").exists():
        fine_tune(sft, out / "sft", arm.enough)
    k3train.train(rl, out / "rl", init_from=out / "sft")
    unseen = {x: (str(HERE / f"{x}.yaml"),) for x in ("reworded", "recombined") if name != "images"}
    sets = {"own": arm.harnesses} | unseen
    how = ["--no-thinking", "--seq-len", arm.seq_len, "--limit", 256, "--batch-size", 32]
    return {
        f"{stage}, {label}": rollout(arm, harnesses, out / stage, *how)
        for label, harnesses in sets.items()
        for stage in ("sft", "rl")
    }


if __name__ == "__main__":
    (root := pathlib.Path(sys.argv[1]).absolute()).mkdir(parents=True, exist_ok=True)
    if not (root / "tokenizer.json").exists():
        write_tokenizer(root / "tokenizer.json", [solved(root, name) for name in ("varied", "images")])
    for arm_name in sys.argv[2:] or ARMS:
        for each in SEEDS:
            print(arm_name, each, train(root, arm_name, each), flush=True)
