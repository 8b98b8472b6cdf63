"""WebDataset: a tar file in which neighbours whose names differ only after the first dot are one record."""

import itertools
import json
import re
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from k3train.data.formats import records
from k3train.data.formats.decoding import DAMAGE
from k3train.data.formats.images import Unreadable
from k3train.data.formats.interleaved import FIELDS, PARALLEL_TEXTS, MediaRecord, has_media, record_of
from k3train.data.formats.json_records import parse_json
from k3train.data.formats.records import BadRecord, TooLarge

# With those that Pillow cannot read, which must be refused and not passed over.
_IMAGE = re.compile(
    r"(.*\.)?(jp[eg2x]|jpeg|jfif|j2k|png|webp|gif|bmp|tiff?|avif|p[bgpn]m|hei[cf]|jxl|svg|image|img)", re.I
)
_VIDEO = re.compile(r"(.*\.)?(mp4|m4v|mov|webm|mkv|avi|mpe?g|flv|wmv|ogv)", re.I)


class _Header(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


def _in_number_order(ending: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", ending))]


def _record(key: str, files: dict[str, Any], field: str) -> MediaRecord | str | BadRecord:
    place, lower = f"sample {key}", {ending.lower(): content for ending, content in files.items()}
    if None in files.values():
        return BadRecord(place, "one of its files is a link. Make the archive with tar --dereference.")
    try:
        written = lower.get("json", b"{}")
        fields = {**parse_json(written.decode(json.detect_encoding(written), "surrogatepass"))}
        text = lower["txt"].decode("utf-8-sig") if "txt" in lower else fields.get(field)
    except TooLarge as error:
        return records.too_long(place, *error.args)
    except UnicodeDecodeError:
        return records.not_unicode(place)
    except (ValueError, TypeError, RecursionError):
        return BadRecord(place, "its .json file is not a JSON object. Correct or remove it.")
    if not isinstance(text, str):
        problem = f"it has no .txt file, nor a .json file with the field {field!r}. A sample's files must"
        text = BadRecord(place, f"{problem} follow each other, as tar --sort=name puts them.")
    elif records.first_invalid(text) is not None:
        text = records.not_unicode(place)

    def ending_of(name: str) -> str:
        return name.rpartition("/")[2].removeprefix(key.rpartition("/")[2] + ".")

    def read(name: str) -> bytes:
        if ending_of(name) not in files:
            raise Unreadable("is missing from the sample.")
        return files[ending_of(name)]

    def names_a_file(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(names_a_file, value))
        return isinstance(value, str) and ending_of(value) in files

    names = [f"{key}.{ending}" for ending in sorted(files, key=_in_number_order)]
    found = {"images": [*filter(_IMAGE.fullmatch, names)], "videos": [*filter(_VIDEO.fullmatch, names)]}
    named = {name: fields[name] for name in (*FIELDS[1:], PARALLEL_TEXTS) if name in fields}
    # A .json file often records only where its image came from, as a URL or an id.
    placed = names_a_file([named.get(name) for name in FIELDS]) or isinstance(text, BadRecord)
    return record_of(place, named if placed or (named and not has_media(found)) else found, text, read)


def _members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file's key, the rest of its name, and its header."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        folder, slash, name = member.name.rpartition("/")
        if not member.isdir() and not name.startswith("."):
            key, _, ending = name.partition(".")
            yield folder + slash + key, ending, member


def _sample(
    archive: tarfile.TarFile, key: str, members: Iterable[Any], field: str, images: bool
) -> MediaRecord | str | BadRecord:
    """An oversized one is refused from a header, with the rest unread."""
    files: dict[str, bytes | None] = {}
    size = 0
    for _, ending, member in members:
        is_text = ending.lower() in ("txt", "json")
        if is_text and member.size > records.MAX_RECORD:
            return records.too_long(f"sample {key}", "bytes")
        if not (content := archive.extractfile(member) if member.isfile() else None):
            files[ending] = None  # a link
        elif not (is_text or images):
            files[ending] = b""
        elif (size := size + member.size) > records.MAX_MEDIA:
            return records.too_long(f"sample {key}", "bytes", records.MAX_MEDIA)
        else:
            files[ending] = content.read()
    return _record(key, files, field)


def read_tar(
    file: IO[bytes], field: str, images: bool
) -> Iterator[tuple[str, MediaRecord | str | BadRecord]]:
    """Each sample's place, and its document."""
    key = ""
    try:
        with tarfile.open(fileobj=file, mode="r|", tarinfo=_Header) as archive:
            for key, members in itertools.groupby(_members(archive), lambda member: member[0]):
                yield f"sample {key}", _sample(archive, key, members, field, images)
    except (tarfile.TarError, *DAMAGE) as error:
        yield "", records.damaged(key and f"sample {key}", error)
