"""Writes the post-training chain's tokenizer, base corpus and conversations: posttrain_data.py FOLDER

All but held_out.jsonl come from the shipped environments' training problems. The conversations are those of a
careless demonstrator, who guesses more often than not and otherwise works the problem out up to three times
over, loosely as the effort says. So SFT teaches every behaviour, and RL has something to choose between.
"""

import json
import pathlib
import random
import sys

import tokenizers

from k3train.objectives.rl.environment import open_environment
from k3train.tokenizers.base import K3_SPECIALS

CONVERSATIONS, DOCUMENTS, GUESSES = 32_000, 60_000, 0.55
EFFORTS = ("low", "high", "max")
# As single tokens, these make a conversation a third as long as it is in bytes.
WORDS = [
    *("message", " role", " type", " tool", " index", " key", '="', "system", "user", "assistant", "think"),
    *("response", "tools", "tool", "call", "argument", "string", "tool-declare", "thinking-effort"),
    *("low", "high", "max", "add ", "sort ", "find ", "get", "key", "no such key"),
]


def write_tokenizer(path: pathlib.Path, tools: list[dict]) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(K3_SPECIALS.values()))
    tokenizer.add_tokens([*WORDS, json.dumps(tools, separators=(",", ":"))])
    tokenizer.save(str(path))


def working(name: str, problem: dict) -> str:
    if name == "sums":
        first, *digits = map(int, problem["prompt"].removeprefix("add ").split("+"))
        return "".join(f"+{digit}={(first := first + digit)}" for digit in digits) + ";"
    return problem["answer" if name == "sorting" else "key"] + ";"


def guess(name: str, problem: dict, pick: random.Random) -> str:
    if name == "sorting":
        return "".join(pick.sample(problem["answer"], len(problem["answer"])))
    return str(int(problem["answer"]) + pick.randint(-4, 4) if name == "sums" else pick.randrange(10, 100))


def replies(name: str, problem: dict, effort: str | None, pick: random.Random) -> list[dict]:
    if pick.random() < GUESSES:
        return [{"role": "assistant", "reasoning_content": "", "content": guess(name, problem, pick)}]
    (times,) = pick.choices((1, 2, 3), [4 if each == effort else 1 for each in EFFORTS])
    thought = {"role": "assistant", "reasoning_content": working(name, problem) * times}
    if name != "lookup":
        return [thought | {"content": problem["answer"]}]
    answer = str(pick.randrange(10, 100))  # Anew each time, so that it can only be read from the tool.
    call = {"type": "function", "function": {"name": "get", "arguments": {"key": problem["key"]}}}
    return [
        thought | {"content": "", "tool_calls": [call]},
        {"role": "tool", "name": "get", "content": answer},
        {"role": "assistant", "reasoning_content": "", "content": answer},
    ]


def main(folder: pathlib.Path) -> None:
    environments, pick = (
        {name: open_environment(name) for name in ("sums", "sorting", "lookup")},
        random.Random(0),
    )

    def draw(names: list[str]) -> tuple[str, dict]:
        return (name := pick.choice(names)), pick.choice(environments[name].problems["train"])

    def document(name: str, problem: dict) -> dict:
        ending = "" if name == "lookup" else problem["answer"]
        return {"text": f"{problem['prompt']}:{working(name, problem)}{ending}"}

    def conversation(name: str, problem: dict) -> dict:
        effort = pick.choice([None, None, *EFFORTS])
        messages = [{"role": "user", "content": problem["prompt"]}, *replies(name, problem, effort, pick)]
        return {"messages": messages, "tools": environments[name].tools, "reasoning_effort": effort}

    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder / "tokenizer.json", environments["lookup"].tools)
    for file, make, count in (
        ("documents", document, DOCUMENTS),
        ("conversations", conversation, CONVERSATIONS),
    ):
        records = (make(*draw(list(environments))) for _ in range(count))
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    openings = [
        {"messages": [{"role": "user", "content": each.problems["test"][index]["prompt"]}]}
        | {"tools": each.tools, "reasoning_effort": "max"}
        for index in range(100)
        for each in environments.values()
    ]
    (folder / "held_out.jsonl").write_text("".join(json.dumps(record) + "\n" for record in openings))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
