"""Records that have images or videos among their text, whichever format they came from."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from k3train import storage
from k3train.data.formats import images, records
from k3train.data.formats.images import Unreadable
from k3train.data.formats.records import BadRecord

FIELDS = ("image", "images", "video", "videos")
# Text and images in two lists of one length, with a null in one wherever the other has an entry.
PARALLEL_TEXTS = "texts"
CHUNK_FRAMES = 4
OR_LEAVE = "To keep only the text, use `k3train prepare --text-only`."

Read = Callable[[str], bytes]


class MediaItem(NamedTuple):
    """An image, or a chunk of video: what the tower attends within."""

    kind: str
    width: int
    height: int
    frames: tuple[bytes, ...]  # each a whole image file


@dataclasses.dataclass(frozen=True)
class Interleaved:
    parts: tuple[str | MediaItem, ...]

    def __len__(self) -> int:
        """Characters and bytes."""
        return sum(len(x) if isinstance(x, str) else sum(map(len, x.frames)) for x in self.parts)


class MediaRecord(NamedTuple):
    """A record whose images have not been read yet."""

    place: str
    fields: Mapping[str, Any]
    text: str | BadRecord  # what the record is without them
    read: Read | None = None  # from a name to bytes. None: a file beside the record's own


def has_media(fields: Mapping[str, Any]) -> bool:
    return any(fields.get(name) not in (None, "", []) for name in FIELDS)


def _is_parallel(fields: Mapping[str, Any]) -> bool:
    return "images" in fields and isinstance(fields.get(PARALLEL_TEXTS), list)


def record_of(
    place: str, fields: Mapping[str, Any], text: str | BadRecord, read: Read | None = None
) -> MediaRecord | str | BadRecord:
    """`text` is what its text field gave. An empty media field counts if the text has a mark for it."""
    if _is_parallel(fields):
        if isinstance(text, BadRecord):
            text = _joined(place, fields[PARALLEL_TEXTS])
            if None in fields[PARALLEL_TEXTS]:
                return MediaRecord(place, fields, text, read)
        elif has_media(fields):
            return BadRecord(place, f"it has both a text and {PARALLEL_TEXTS!r}. Keep one of them.")
    marked = isinstance(text, str) and any(f"<{x.rstrip('s')}>" in text for x in FIELDS if x in fields)
    return MediaRecord(place, fields, text, read) if marked or has_media(fields) else text


def _joined(place: str, texts: list[Any]) -> str | BadRecord:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str | None) or records.first_invalid(text or "") is not None:
            return BadRecord(place, f"entry {number} of {PARALLEL_TEXTS!r} must be Unicode text or null.")
    return "".join(filter(None, texts))


def file_reader(folder: str) -> Read:
    def located(name: str) -> Any:
        return storage.as_path(name) if storage.is_bucket(name) else storage.as_path(folder) / name

    def read(name: str) -> bytes:
        name = name.removeprefix("file://")
        if re.match(r"\w+://|data:", name) and not storage.is_bucket(name):
            raise Unreadable(f"is a URL. Download it, and give its path. {OR_LEAVE}")
        # Windows writes backslashes, and macOS opens a name however its accents are composed.
        spellings = (unicodedata.normalize(form, name).replace("\\", "/") for form in ("NFC", "NFD"))
        for spelling in dict.fromkeys((name, *spellings)):
            try:
                with located(spelling).open("rb") as file:
                    if file.seek(0, os.SEEK_END) > records.MAX_MEDIA:
                        raise Unreadable(f"has more than {records.MAX_MEDIA:,} bytes. Scale it down.")
                    file.seek(0)
                    return file.read()
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
                continue
            except OSError as error:
                if isinstance(fault := storage.fault(name, error), storage.Unavailable):
                    raise fault from error
                raise Unreadable(f"cannot be read: {error.strerror or error}.") from error
        raise Unreadable(f"is missing: there is no file {located(name)}. Correct the path.")

    return read


def _frames(value: Any, kind: str, number: int, read: Read) -> list[tuple[tuple[int, int], bytes]]:
    """The size and the file of each frame. All are decoded now, so that training never meets a bad one."""
    if kind == "video" and isinstance(value, list):
        return [frame for i, x in enumerate(value, 1) for frame in _frames(x, "frame", i, read)]
    if isinstance(value, dict):  # As Hugging Face's datasets store an image.
        value = value.get("bytes") or value.get("path")
    try:
        if not isinstance(value, str | bytes):
            raise Unreadable(f"is neither a path nor a file's bytes. {OR_LEAVE}")
        data = read(value) if isinstance(value, str) else value
        frames = images.decode(data, every_frame=kind == "video")
    except Unreadable as error:
        raise Unreadable(
            f"{kind} {repr(value[:200]) if isinstance(value, str) else number} {error}"
        ) from error
    return [(frame.size, images.as_png(frame) if len(frames) > 1 else data) for frame in frames]


def _items(value: Any, kind: str, number: int, read: Read) -> list[MediaItem]:
    frames = _frames(value, kind, number, read)
    if len({size for size, _ in frames}) != 1 or len(frames) > images.MAX_FRAMES:
        raise Unreadable(f"video {number} must have 1 to {images.MAX_FRAMES} frames, all of one size.")
    chunks = (frames[start : start + CHUNK_FRAMES] for start in range(0, len(frames), CHUNK_FRAMES))
    return [MediaItem(kind, *chunk[0][0], tuple(data for _, data in chunk)) for chunk in chunks]


def _listed(fields: Mapping[str, Any], kind: str) -> list[Any]:
    found: list[Any] = []
    for name in (kind, f"{kind}s"):
        value = fields.get(name)
        found += value if isinstance(value, list) and name != "video" else [value]
    return [value for value in found if value not in (None, "", [])]


def _marked(text: str, fields: Mapping[str, Any], read: Read) -> Iterator[str | MediaItem]:
    """Each goes at its `<image>` or `<video>` in the text; with no such marks, before the text."""
    waiting = {}
    for kind in ("image", "video"):
        values, marks = _listed(fields, kind), text.count(mark := f"<{kind}>")
        # A failed download leaves a null. Beside the other kind, it is only a column that the row lacks.
        lost = not has_media(fields) and (kind in fields or f"{kind}s" in fields)
        if (values or lost) and marks and marks != len(values):
            raise Unreadable(
                f"the text has {marks} {mark} marks for {len(values)} {kind}s. Give one for each."
            )
        found = [_items(value, kind, number, read) for number, value in enumerate(values, 1)]
        if values and marks:
            waiting[mark] = iter(found)
        else:
            yield from (item for items in found for item in items)
    for part in re.split(f"({'|'.join(waiting)})", text) if waiting else [text]:
        yield from next(waiting[part]) if part in waiting else [part]


def _parallel(fields: Mapping[str, Any], read: Read) -> Iterator[str | MediaItem]:
    texts, values = fields[PARALLEL_TEXTS], fields["images"]
    if has_media({**fields, "images": None}):
        raise Unreadable(f"only 'images' can go with {PARALLEL_TEXTS!r}. Use a text with marks.")
    if not isinstance(values, list) or len(values) != len(texts):
        raise Unreadable(f"{PARALLEL_TEXTS!r} and 'images' must be lists of one length.")
    for number, (text, value) in enumerate(zip(texts, values, strict=True), 1):
        if text is None and value is None:
            raise Unreadable(f"image {number} is null, and so is its entry of {PARALLEL_TEXTS!r}. {OR_LEAVE}")
        yield from [] if value is None else _items(value, "image", number, read)
        yield text or ""


def load(record: MediaRecord, read: Read) -> Interleaved | str | BadRecord:
    fields, read = record.fields, record.read or read
    if isinstance(record.text, BadRecord):
        return record.text
    parallel = _is_parallel(fields) and (has_media(fields) or None in fields[PARALLEL_TEXTS])
    try:
        found = tuple(_parallel(fields, read) if parallel else _marked(record.text, fields, read))
    except Unreadable as error:
        return BadRecord(record.place, str(error))
    texts = [part for part in found if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(found) else Interleaved(found)
