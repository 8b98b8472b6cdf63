"""Benchmarks of data preparation, the loader and start-up. Each makes its own data under --scratch.

python scripts/bench_data.py prepare --tokenizer openai-community/gpt2 --megabytes 100 1000
python scripts/bench_data.py prepare --tokenizer openai-community/gpt2 --as-tiktoken --megabytes 100 1000
python scripts/bench_data.py loader
python scripts/bench_data.py startup --documents 100000000
python scripts/bench_data.py chats --conversations 100000 1000000
"""

import argparse
import base64
import gc
import itertools
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from k3train import storage
from k3train.config.data import DataConfig
from k3train.data.loader.corpus import Corpus
from k3train.data.prepare import job as prepare
from k3train.data.prepare.manifest import complete
from k3train.data.prepare.shard import Commit
from k3train.data.sources import store
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.stdlib import StandardLibrary
from k3train.data.threads import usable_cores
from k3train.tokenizers.base import ByteTokenizer
from k3train.tokenizers.load import load_tokenizer

BYTES = ByteTokenizer()
SEQ_LEN = 8192
# A child inherits its parent's peak in `getrusage`, but not in /proc.
WITH_PEAK = (
    "import sys; from k3train.cli.main import main; code = main(sys.argv[1:]); "
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]); sys.exit(code)"
)
FIRST_CHAT_BATCH = """
import sys, time
from k3train.config.files import load_config
from k3train.data.loader import Loader

keys = {"objective": "sft", "data.path": sys.argv[1], "train.seq_len": sys.argv[2], "train.batch_size": "8"}
config = load_config("smoke", keys | {"data.tokenizer": sys.argv[1], "model.vocab_size": "262144"})
start = time.perf_counter()
stream = (data := Loader(config)).stream()
stream.batch(10**6)
first, start = time.perf_counter() - start, time.perf_counter()
used = [(stream.batch(n).segment_ids > 0).mean() for n in range(50)]
speed = 50 * 8 * stream.seq_len / (time.perf_counter() - start)
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
print(
    f"  rows of {stream.seq_len}: first batch after {first:.2f} s, peak {peak} MiB, {speed / 1e6:.2f} "
    f"million tokens a second, {sum(used) / 50:.2%} of 400 rows filled. "
    + data.corpora[0].components[0].source.describe_losses()
)
"""


def documents(total: int, size: int = 4000) -> Iterator[str]:
    """The standard library's text, over and over, in documents of `size` characters."""
    source = StandardLibrary(BYTES)
    ((tokens, last),) = source.read([(0, source.edges[-1])])
    text = tokens[~last].astype(np.uint8).tobytes().decode()
    for start in range(0, total, size):
        start %= len(text) - size
        yield text[start : start + size]


def write_jsonl(path: Path, texts: Iterator[str]) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return str(path)


def as_tiktoken(name: str, folder: Path) -> str:
    """A byte-level vocabulary, rewritten in K3's format."""
    pieces = [piece for piece in load_tokenizer(name).pieces() if piece]
    path = folder / "tiktoken.model"
    path.write_text("".join(f"{base64.b64encode(p).decode()} {rank}\n" for rank, p in enumerate(pieces)))
    return str(path)


def own_speed(name: str) -> float:
    """Characters a second through the library's fastest batch call, on all cores, from texts in memory."""
    tokenizer: Any = load_tokenizer(name)
    calls: dict[str, Callable[[list[str]], Any]] = {
        "bytes": tokenizer.encode_batch,
        "hf": lambda texts: tokenizer._backend.encode_batch_fast(texts, add_special_tokens=False),
        "tiktoken": lambda texts: tokenizer._backend.encode_ordinary_batch(texts, num_threads=usable_cores()),
    }
    call, texts, speeds = calls[tokenizer.to_json()["kind"]], list(documents(20_000_000)), []
    for size in (256, 1024, len(texts)):
        start = time.perf_counter()
        for i in range(0, len(texts), size):
            call(texts[i : i + size])
        speeds.append(sum(map(len, texts)) / (time.perf_counter() - start))
    return max(speeds)


def bench_prepare(args: argparse.Namespace, folder: Path) -> None:
    name = as_tiktoken(args.tokenizer, folder) if args.as_tiktoken else args.tokenizer
    own = own_speed(name)
    print(f"the tokenizer alone: {own / 1e6:.1f} MB/s")
    for megabytes in args.megabytes:
        path = write_jsonl(folder / "input.jsonl", documents(megabytes * 10**6))
        command = ["prepare", path, "--out", str(folder / str(megabytes)), "--tokenizer", name]
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", WITH_PEAK, *command], stderr=subprocess.DEVNULL)
        speed = megabytes * 1e6 / (time.perf_counter() - start)
        print(
            f"{megabytes} MB: {speed / 1e6:.1f} MB/s, {speed / own:.0%} of that, peak {int(peak) >> 10} MiB"
        )


def write_megatron(prefix: Path, count: int, length: int) -> str:
    """`count` documents of `length` zeros, which take no space in a sparse file."""
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1))
        np.full(count, length, np.int32).tofile(index)
        np.arange(0, 2 * length * count, 2 * length, dtype=np.int64).tofile(index)
        np.arange(count + 1, dtype=np.int64).tofile(index)
    with prefix.with_suffix(".bin").open("wb") as data:
        data.truncate(2 * length * count)
    return str(prefix)


def write_store(path: Path, count: int, length: int) -> str:
    """`count` equal documents, written without reading or tokenising any text."""
    root, step = storage.as_path(path), 2**22
    shard, hashes = store.shard_folder(root, 0), np.random.default_rng(0).integers
    document = BYTES.encode_documents(["x" * (length - 1)])
    for start in range(0, count, step):
        stop = min(start + step, count)
        store.write_at(shard / "tokens", start * length, np.tile(document, stop - start))
        store.write_at(shard / "ends", start, np.arange(start + 1, stop + 1) * length)
        store.write_at(shard / "draws", start, hashes(2**32, size=stop - start, dtype=np.uint32))
    manifest = prepare.new_manifest(prepare.Job([], str(path)), [], BYTES)
    complete(root, manifest, [Commit(tokens=count * length, fingerprint=Fingerprint(count, 1))])
    return str(path)


def forget_cached_pages(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bench_loader(args: argparse.Namespace, folder: Path) -> None:
    paths: dict[str, str | None] = {"standard library, in memory": None}
    for count, size in ((100_000, 4000), (2_000_000, 100), (60_000, 100)):
        out = str(folder / f"{count}")
        prepare.prepare(
            prepare.Job([write_jsonl(folder / "input.jsonl", documents(count * size, size))], out)
        )
        paths[f"store, {count:,} documents of {size} tokens"] = out
    paths["Megatron, 1,000,000 documents of 1000 tokens"] = write_megatron(folder / "megatron", 10**6, 1000)
    for label, path in paths.items():
        stream = Corpus(DataConfig(path=path), 272).stream(batch_size=32, seq_len=SEQ_LEN, seed=0)
        forget_cached_pages(folder)
        batches = stream.iterate(0)
        start = time.perf_counter()
        tokens = sum(batch.inputs.size for batch in itertools.islice(batches, 100))
        print(f"{label}: {tokens / (time.perf_counter() - start) / 1e6:.1f} million tokens a second")
        batches.close()


def bench_startup(args: argparse.Namespace, folder: Path) -> None:
    paths = {
        "store": write_store(folder / "store", args.documents, 8),
        "Megatron": write_megatron(folder / "megatron", args.documents, 10_000),
    }
    for label, path in paths.items():
        config, shape = DataConfig(path=path, allow_change=True), {"batch_size": 32, "seed": 0}
        corpus = Corpus(config, 272)
        print(f"{label}: {args.documents:,} documents, {corpus.components[0].source.edges[-1]:,} tokens")
        stream = corpus.stream(seq_len=SEQ_LEN, **shape)
        cases = {f"step {n + 1:,}": stream.position(n) for n in (0, 10**3, 10**6, 10**9)}
        changed = None
        for n, seq_len in ((1000, 1024), (2000, 2048), (3000, 4096)):
            changed = corpus.stream(seq_len=seq_len, resume=changed, **shape).position(n)
        cases["after three changes of seq_len"] = corpus.stream(
            seq_len=SEQ_LEN, resume=changed, **shape
        ).position(4000)
        # Mapped pages stay cached for as long as the map is open.
        del corpus, stream
        for case, position in cases.items():
            gc.collect()
            forget_cached_pages(folder)
            start = time.perf_counter()
            Corpus(config, 272).stream(seq_len=SEQ_LEN, resume=position, **shape).batch(
                position["next_batch"]
            )
            print(f"  {case}: first batch after {time.perf_counter() - start:.2f} s")


def bench_chats(args: argparse.Namespace, folder: Path) -> None:
    """Questions and answers, the answers of a log-normal length with a median of 40 characters."""
    for count in args.conversations:
        sizes = np.random.default_rng(0).lognormal(np.log(40), 1, count).astype(int) + 1
        with (path := folder / "input.jsonl").open("w") as file:
            for i, size in enumerate(sizes.tolist()):
                file.write(json.dumps({"question": f"{i}?", "answer": ("word " * size)[:size]}) + "\n")
        command = [
            "prepare",
            str(path),
            "--out",
            out := str(folder / str(count)),
            "--tokenizer",
            args.tokenizer,
        ]
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", WITH_PEAK, *command], stderr=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        print(f"{count:,} conversations: prepared in {seconds:.0f} s, peak {int(peak) >> 10} MiB", flush=True)
        for seq_len in (512, SEQ_LEN):
            forget_cached_pages(Path(out))
            subprocess.check_call([sys.executable, "-c", FIRST_CHAT_BATCH, out, str(seq_len)])


def main() -> None:
    benchmarks = {
        "prepare": bench_prepare,
        "loader": bench_loader,
        "startup": bench_startup,
        "chats": bench_chats,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--scratch", help="where to make the data (default: the temporary folder)")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--as-tiktoken", action="store_true", help="use its vocabulary in K3's format")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--documents", type=int, default=10**8)
    parser.add_argument("--conversations", type=int, nargs="+", default=[10**5, 10**6])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        benchmarks[args.benchmark](args, Path(folder))


if __name__ == "__main__":
    main()
