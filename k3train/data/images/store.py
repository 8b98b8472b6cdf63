"""The images of a token store, and its indexes of rows. They are read as they are needed."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from k3train import storage
from k3train.console import console
from k3train.data.images.rows import ImagePacking, ImageRows, row_starts
from k3train.data.sources import store
from k3train.data.sources.media import COLUMNS, Media, shift
from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer

# Up to this many items, and rows, packing takes a few seconds at start-up. Past it, it must be stored.
PACKED_AT_START = 2**20


def _media(root: epath.Path, manifest: dict[str, Any]) -> Media:
    sizes = manifest["shard_image_bytes"]
    starts = (itertools.accumulate(x, initial=0) for x in (manifest["shard_tokens"], sizes))
    shifts = list(map(shift, *starts))
    table = store.sharded(root, "items", manifest["shard_images"], shape=(COLUMNS,), shifts=shifts)
    return Media(table, store.sharded(root, "images", sizes), manifest["frames"])


def _stored_rows(root: epath.Path, packing: ImagePacking) -> int | None:
    """How many rows its index has. The file that says so is written once that is whole."""
    note = root / "rows" / f"{packing.name}.json"
    return json.loads(storage.read_bytes(note))["rows"] if storage.exists(note) else None


def write_indexes(root: epath.Path, manifest: dict[str, Any], packings: Sequence[ImagePacking]) -> None:
    """Packs the rows of the store, and of its validation split, once and for all."""
    if manifest.get("validation") and (own := store.read_manifest(root / store.VALIDATION)):
        packings = [dataclasses.replace(packing, held_out=0.0) for packing in packings]
        write_indexes(root / store.VALIDATION, own, packings)
    for packing in dict.fromkeys(packings) if manifest.get("images") else ():
        text = store.TokenStore(root, manifest, load_tokenizer(str(root)))
        if not (rows := _stored_rows(root, packing := packing.for_text(text))):
            starts = row_starts(_media(root, manifest).table, text.edges, packing)
            store.write_at(root / "rows" / packing.name, 0, starts.ravel())
            rows = len(starts) - 1
            storage.write_atomically(root / "rows" / f"{packing.name}.json", json.dumps({"rows": rows}))
        console.print(f"Packed {root} into {rows:,} rows of {packing.seq_len:,} tokens.", soft_wrap=True)


def open_images(
    root: epath.Path, manifest: dict[str, Any], text: store.TokenStore, packing: ImagePacking
) -> ImageRows:
    media, starts = _media(root, manifest), None
    if rows := _stored_rows(root, packing):
        starts = store.ShardedArray(root, [f"rows/{packing.name}"], [rows + 1], (2,))
    elif max(len(media.table), manifest["tokens"] // packing.seq_len) > PACKED_AT_START:
        raise InputError(
            f"{root} is too large to pack into rows of {packing.seq_len} at every start. Do it once, with "
            f"this run's config, whose data.held_out must be {packing.held_out}: k3train prepare {root} "
            f"--out {root} --config C"
        )
    # A copy that stopped early should fail now, not hours into the run.
    media.files[-1:]
    return ImageRows(text, media, packing, starts)
