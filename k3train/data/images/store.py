"""The images of a token store, and its indexes of rows. They are read as they are needed."""

import itertools
import json
from typing import Any

from etils import epath

from k3train import storage
from k3train.data.images.rows import ImagePacking, ImageRows, row_starts
from k3train.data.sources import store
from k3train.data.sources.media import COLUMNS, Media, shift
from k3train.errors import InputError

# Up to this many items, and rows, packing takes a few seconds at start-up. Past it, it must be stored.
PACKED_AT_START = 2**20


def _media(root: epath.Path, manifest: dict[str, Any]) -> Media:
    items, sizes = manifest["shard_images"], manifest["shard_image_bytes"]
    folders = [store.shard_folder(root, shard) for shard in range(len(items))]
    starts = (itertools.accumulate(x, initial=0) for x in (manifest["shard_tokens"], sizes))
    table = store.Joined(
        [folder / "items" for folder in folders], items, (COLUMNS,), list(map(shift, *starts))
    )
    return Media(table, store.Joined([folder / "images" for folder in folders], sizes), manifest["frames"])


def _index(root: epath.Path, packing: ImagePacking) -> tuple[epath.Path, epath.Path]:
    """The array, and the file that says that it is whole."""
    return root / "rows" / packing.name, root / "rows" / f"{packing.name}.json"


def write_index(root: epath.Path, manifest: dict[str, Any], packing: ImagePacking) -> int:
    """Packs the store's rows once and for all. Returns how many there are."""
    array, note = _index(root, packing)
    if not storage.exists(note):
        starts = row_starts(_media(root, manifest).table, store.read_edges(root), packing)
        store.write_at(array, 0, starts.ravel())
        storage.write_atomically(note, json.dumps({"rows": len(starts) - 1}))
    return json.loads(storage.read_bytes(note))["rows"]


def open_images(
    root: epath.Path, manifest: dict[str, Any], text: store.TokenStore, packing: ImagePacking
) -> ImageRows:
    media, (array, note), starts = _media(root, manifest), _index(root, packing), None
    if storage.exists(note):
        starts = store.Joined([array], [write_index(root, manifest, packing) + 1], (2,))
    elif max(len(media.table), manifest["tokens"] // packing.seq_len) > PACKED_AT_START:
        raise InputError(
            f"{root} is too large to pack into rows of {packing.seq_len} at every start. Do it once, with "
            f"this run's config, whose data.held_out must be {packing.held_out}: k3train prepare {root} "
            f"--out {root} --config C"
        )
    # A copy that stopped early should fail now, not hours into the run.
    media.files[-1:]
    return ImageRows(text, media, packing, starts)
