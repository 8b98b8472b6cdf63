"""A token store of conversations or of preference pairs: writing its index, and opening it."""

from collections.abc import Sequence
from typing import Any

from etils import epath

from k3train.data.sources import store
from k3train.data.sources.conversations import Examples, held_limit
from k3train.data.sources.length_index import COLUMNS, LENGTH, index_parts
from k3train.tokenizers.base import Tokenizer

# Up to so many tokens, or entries, it is quicker to read them all than to ask for each example's.
_TOKENS_WHOLE = 2**22
_INDEX_WHOLE = 2**17


def write_index(root: epath.Path, pairs: bool, counts: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
    """For shards with so many examples and tokens. Returns what the manifest must hold."""
    ends, hashes = store.document_ends(root, counts, sizes)[:], store.sharded(root, "draws", counts)[:]
    entries = 0
    for part in index_parts(store.sharded(root, "tokens", sizes, cached=False), ends, hashes, pairs):
        store.write_at(root / store.INDEX, entries * COLUMNS, part.ravel())
        entries += len(part)
    draws = [int(hashes.min()) >> 32, int(hashes.max()) >> 32]
    return {"index_entries": entries, "longest": int(part[-1, LENGTH]), "draw_range": draws}


def open_examples(
    root: epath.Path, manifest: dict[str, Any], tokenizer: Tokenizer, share: float
) -> tuple[Examples, int]:
    """With the hash below which they are held out."""
    store.check_usable(root, manifest, tokenizer)
    # An epoch reads each example once, from anywhere, so a cache would only grow.
    tokens = store.sharded(root, "tokens", manifest["shard_tokens"], cached=False)
    index = store.ShardedArray(root, [store.INDEX], [manifest["index_entries"]], (COLUMNS,), cached=False)
    # A copy that stopped early should fail now, not hours into the run.
    tokens.read([(0, 1), (len(tokens) - 1, len(tokens))])
    examples = Examples(
        tokens.in_memory(_TOKENS_WHOLE),
        index.in_memory(_INDEX_WHOLE),
        manifest["documents"],
        manifest["longest"],
        manifest["fingerprint"].encode(),
        manifest["holds"] == "pairs",
        manifest["empty"],
        manifest["equal"],
    )
    lowest, highest = manifest["draw_range"]
    return examples, held_limit(lowest, highest, share)
