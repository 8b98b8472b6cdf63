"""The images of a token store, and its indexes of rows. They are read as they are needed."""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from k3train import storage
from k3train.data import store
from k3train.data.image_rows import Fitting, ImageRows, row_starts
from k3train.data.media import COLUMNS, Media, shift
from k3train.errors import InputError

# Up to this many items, and rows, packing takes a few seconds at start-up. Past it, it must be stored.
PACKED_AT_START = 2**20


class _Joined:
    """Stored arrays end to end, whose entries have `shape`. Each part's entries get its `shifts` added."""

    def __init__(
        self, paths: Sequence[epath.Path], sizes: Sequence[int], shape: tuple = (), shifts: Sequence = ()
    ) -> None:
        self._paths, self._shape, self._shifts = paths, shape, shifts
        self._starts, context = np.cumsum([0, *sizes]), store.cached_context()
        self._open = functools.cache(lambda part: store.open_array(paths[part], context))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        (start, stop, _), width, found = span.indices(len(self)), math.prod(self._shape), []
        while start < stop:
            part = int(self._starts.searchsorted(start, "right")) - 1
            first, end = self._starts[part], min(stop, self._starts[part + 1])
            try:
                flat = self._open(part)[(start - first) * width : (end - first) * width].read().result()
            except (ValueError, IndexError) as error:
                raise store.damaged(self._paths[part], error) from error
            found.append(flat.reshape(-1, *self._shape) + (self._shifts[part] if self._shifts else 0))
            start = end
        return np.concatenate(found) if found else np.zeros((0, *self._shape), np.int64)


def _media(root: epath.Path, manifest: dict[str, Any]) -> Media:
    items, sizes = manifest["shard_images"], manifest["shard_image_bytes"]
    folders = [store.shard_folder(root, shard) for shard in range(len(items))]
    starts = (itertools.accumulate(x, initial=0) for x in (manifest["shard_tokens"], sizes))
    table = _Joined([folder / "items" for folder in folders], items, (COLUMNS,), list(map(shift, *starts)))
    return Media(table, _Joined([folder / "images" for folder in folders], sizes), manifest["frames"])


def _index(root: epath.Path, fitting: Fitting) -> tuple[epath.Path, epath.Path]:
    """The array, and the file that says that it is whole."""
    return root / "rows" / fitting.name, root / "rows" / f"{fitting.name}.json"


def write_index(root: epath.Path, manifest: dict[str, Any], fitting: Fitting) -> int:
    """Packs the store's rows once and for all. Returns how many there are."""
    array, note = _index(root, fitting)
    if not storage.exists(note):
        starts = row_starts(_media(root, manifest).table, store.read_edges(root), fitting)
        store.write_at(array, 0, starts.ravel())
        storage.write_atomically(note, json.dumps({"rows": len(starts) - 1}))
    return json.loads(note.read_bytes())["rows"]


def open_images(
    root: epath.Path, manifest: dict[str, Any], text: store.TokenStore, fitting: Fitting
) -> ImageRows:
    media, (array, note), starts = _media(root, manifest), _index(root, fitting), None
    if storage.exists(note):
        starts = _Joined([array], [write_index(root, manifest, fitting) + 1], (2,))
    elif max(len(media.table), manifest["tokens"] // fitting.seq_len) > PACKED_AT_START:
        raise InputError(
            f"{root} is too large to pack into rows of {fitting.seq_len} at every start. Do it once, with "
            f"this run's config, whose data.held_out must be {fitting.held_out}: k3train prepare {root} "
            f"--out {root} --config C"
        )
    # A copy that stopped early should fail now, not hours into the run.
    media.files[-1:]
    return ImageRows(text, media, fitting, starts)
