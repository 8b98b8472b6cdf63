"""Documents with images: their formats, their token store, and their rows."""

import io
import json
import pathlib
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from k3train.cli.main import main
from k3train.data.batch import pack_for
from k3train.data.formats import documents
from k3train.data.formats.files import find_files
from k3train.data.formats.interleaved import Interleaved, MediaItem
from k3train.data.images import rows as image_rows
from k3train.data.images import store as image_store
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.loader import Loader
from k3train.data.loader.factory import SourceFactory
from k3train.data.prepare import shard
from k3train.data.prepare.job import Job, prepare
from k3train.data.sources.base import MemorySource
from k3train.data.sources.tokenizing import tokenize
from k3train.errors import InputError
from k3train.tokenizers.base import ByteTokenizer
from tests.conftest import ROOT
from tests.toys import config
from tests.trainer.runs import write_corpus
from tests.vision.toys import PLACEHOLDER, encoded, image_corpus, noise, seeing, write_records

BYTES, VISION = ByteTokenizer(), seeing().model.vision
A, B = noise(8, 4, 1), noise(3, 5, 2)
FILES = {"a.png": encoded(A), "b.png": encoded(B)}
BOTH = "one <image> two <image>"
PARALLEL = {"texts": ["one ", None, " two ", None], "images": [None, "a.png", None, "b.png"]}


def wrapped(label, tokens):
    return f"<|media_begin|>{label}<|media_content|>{'<|media_pad|>' * tokens}<|media_end|>"


def rows_of(path, seq_len=128):
    source = SourceFactory(BYTES, "text", ImagePacking(VISION, seq_len)).for_eval(str(path))
    return [source.row(number) for number in range(source.edges[-1] // seq_len)]


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_parquet(path, **record):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    return path


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize(
    "write",
    [
        lambda at: write_records(at / "x.jsonl", [{"text": BOTH, "images": ["a.png", str(at / "b.png")]}]),
        lambda at: write_records(at / "x.jsonl", [PARALLEL]),
        lambda at: write_parquet(at / "x.parquet", text=BOTH, images=list(FILES.values())),
        lambda at: write_parquet(
            at / "x.parquet",
            texts=["one ", None, " two ", None],
            images=[
                None,
                {"bytes": FILES["a.png"], "path": "gone.png"},
                None,
                {"bytes": None, "path": "b.png"},
            ],
        ),
        lambda at: write_tar(
            at / "x.tar",
            {
                "d/k.10.png": FILES["b.png"],
                "d/._k.txt": b"",
                "d/k.9.PNG": FILES["a.png"],
                "d/k.txt": BOTH.encode(),
            },
        ),
        lambda at: write_tar(
            at / "x.tar.gz",
            {f"k.{name}": content for name, content in FILES.items()}
            | {"k.json": json.dumps({"text": BOTH, "images": ["a.png", "k.b.png"]}).encode()},
        ),
        lambda at: write_tar(
            at / "x.tar",
            {f"k.{name}": content for name, content in FILES.items()}
            | {"k.json": json.dumps({"text": BOTH, "images": ["http://a/1.png"], "video": "id7"}).encode()},
        ),
        lambda at: write_tar(
            at / "x.tar",
            {f"k.{name}": content for name, content in FILES.items()}
            | {"k.json": json.dumps(PARALLEL).encode()},
        ),
    ],
)
def test_every_format_gives_the_same_row(folder, write):
    (run,) = rows_of(write(folder))
    assert BYTES.decode(run.tokens) == f"one {wrapped('image 8x4', 2)} two {wrapped('image 3x5', 2)}[EOS]"
    batch = pack_for(VISION, [[run]], 128)
    at = np.flatnonzero(batch.inputs[0] == PLACEHOLDER)
    assert batch.grids[0, at].tolist() == [[1, 2, 4, 0], [1, 2, 4, 1], [1, 4, 2, 0], [1, 4, 2, 1]]
    assert np.flatnonzero(batch.weights[0, : len(run.tokens) - 1] == 0).tolist() == (at - 1).tolist()
    tiles = np.einsum("nabcij->naibjc", batch.pixels[0, at, :48].reshape(4, 2, 2, 3, 2, 2)).reshape(
        4, 4, 4, 3
    )
    np.testing.assert_array_equal(np.hstack(tiles[:2]), A)
    np.testing.assert_array_equal(np.vstack(tiles[2:]), np.pad(B, [(0, 3), (0, 1), (0, 0)]))
    assert batch.pixels.sum() == A.sum() + B.sum()


@pytest.mark.parametrize(
    ("stored", "written"),
    [("\xe9.png", "d/e\u0301.png"), ("e\u0301.png", "d/\xe9.png"), ("a.png", ".\\d\\a.png")],
)
def test_a_path_from_another_system_is_found(tmp_path, stored, written):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / stored).write_bytes(FILES["a.png"])
    (run,) = rows_of(write_records(tmp_path / "x.jsonl", [{"text": "a", "image": written}]))
    assert BYTES.decode(run.tokens) == f"{wrapped('image 8x4', 2)}a[EOS]"


def test_a_video_is_cut_into_chunks_of_four_frames(folder):
    frames = [Image.new("RGB", (4, 4), (40 * number, 0, 0)) for number in range(6)]
    (folder / "clip.gif").write_bytes(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    for number, frame in enumerate(frames):
        frame.save(folder / f"{number}.png")
    for video in ("clip.gif", [f"{number}.png" for number in range(6)]):
        (run,) = rows_of(write_records(folder / "x.jsonl", [{"text": "red", "video": video}]))
        assert BYTES.decode(run.tokens) == 2 * wrapped("video 4x4", 1) + "red[EOS]"
        assert [x.patches[:, 0, 0, 0, 0, 0].tolist() for x in run.pictures] == [[0, 40, 80, 120], [160, 200]]
    with pytest.raises(InputError, match=r"model\.vision\.init_pos_emb_time: is 1.* Set it to 4"):
        Loader(seeing(data__path=folder / "x.jsonl", model__vision__init_pos_emb_time=1))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": "c.png"}, "image 'c.png' is missing"),
        ({"image": "cut.png"}, "image 'cut.png' is cut short"),
        ({"image": "x.jsonl"}, "is none of JPEG"),
        ({"image": "https://example.invalid/a.png"}, "is a URL"),
        ({"image": 7}, "image 1 is neither a path"),
        ({"images": ["a.png"], "text": BOTH}, "2 <image> marks for 1 images"),
        ({"video": ["a.png", "b.png"]}, "all of one size"),
        ({"images": ["a.png"], "text": None}, "'text' is null"),
        ({"image": None, "text": "<image> a cat"}, "1 <image> marks for 0 images"),
        ({"text": None, "texts": ["a", None], "images": [None, None]}, "image 2 is null"),
        ({"text": None, "texts": [None, None], "images": ["a.png", None]}, "image 2 is null"),
        ({"images": ["a.png"], "texts": [None]}, "both a text and 'texts'"),
        ({"text": None, "texts": ["a"], "images": [None], "video": ["a.png"]}, "only 'images' can go"),
    ],
)
def test_a_bad_record_is_named_or_skipped(folder, record, message):
    (folder / "cut.png").write_bytes(FILES["a.png"][:-40])
    good = {"text": "fine", "image": "a.png"}
    path = write_records(folder / "x.jsonl", [good, {"text": "bad"} | record, good])
    with pytest.raises(InputError, match=rf"x\.jsonl, line 2: .*{message}"):
        prepare(Job([path], str(folder / "store")))
    counts = prepare(Job([path], str(folder / "store"), skip_bad=True))
    assert (counts["documents"], counts["images"], counts["skipped"]) == (2, 2, 1)


def test_bad_archives_and_tables_name_their_record(folder):
    sample = {"k.png": FILES["a.png"], "k.txt": b"a"}
    whole = write_tar(folder / "whole.tar", sample | {"l.txt": b"b"}).read_bytes()
    (folder / "cut.tar").write_bytes(whole[:2048])
    for path, message in (
        (folder / "cut.tar", "sample k: the file is cut short"),
        (write_tar(folder / "1.tar", sample | {"l.png": FILES["a.png"]}), "sample l: it has no .txt"),
        (
            write_tar(folder / "2.tar", sample | {"k.mp4": b"mp4"}),
            "sample k: video 'k.mp4' .* list of its frames",
        ),
        (write_parquet(folder / "x.parquet", text="a", image=b"jpeg"), "row 1: image 1 is damaged"),
        (write_parquet(folder / "y.parquet", text="<image>", image=None), "row 1: .* for 0 images"),
        (write_tar(folder / "3.tar", {"k.txt": b"<image>"}), "sample k: .* for 0 images"),
    ):
        with pytest.raises(InputError, match=f"{path.name}, .*{message}"):
            rows_of(path)


def item(width, height, frames):
    return MediaItem("image", width, height, (encoded(np.zeros((1, 1), np.uint8)),) * frames)


PARTS = st.text("ab", min_size=1, max_size=70) | st.builds(item, *[st.integers(1, 40)] * 2, st.integers(1, 2))


@given(st.lists(st.lists(PARTS, min_size=1, max_size=4), max_size=8), st.integers(16, 90), st.integers(1, 9))
def test_rows_hold_everything_once_and_cut_no_item(parts, seq_len, at_once):
    data = tokenize([Interleaved(tuple(x)) for x in (*parts, [item(5, 5, 1)], ["b" * 99])], BYTES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_rows, "_ITEMS_AT_ONCE", at_once)
        source = ImageRows(MemorySource(data, BYTES.eos_id), data.media, ImagePacking(VISION, seq_len))
    rows = [source.row(number) for number in range(source.edges[-1] // seq_len)]
    tokens = np.concatenate([run.tokens for run in rows])
    repeated = (tokens == PLACEHOLDER) & (np.roll(tokens, 1) == PLACEHOLDER)
    np.testing.assert_array_equal(tokens[~repeated], data.tokens)

    # A plain greedy packer, over the pieces that must stay whole.
    sizes, begin, end = [0], BYTES.specials["<|media_begin|>"], BYTES.specials["<|media_end|>"]
    for document in np.split(tokens, np.flatnonzero(tokens == BYTES.eos_id)[:-1] + 1):
        edges = np.flatnonzero(np.cumsum(document == begin) == np.cumsum(document == end)) + 1
        whole = begin in document and len(document) <= seq_len
        for size in [len(document)] if whole else np.diff(edges, prepend=0):
            sizes[-1:] = [sizes[-1] + size] if sizes[-1] + size <= seq_len else [sizes[-1], size]
    assert [len(run.tokens) for run in rows] == sizes
    for run, after in zip(rows, rows[1:], strict=False):
        assert run.following == (None if run.last[-1] else after.tokens[0])
        placed = [x.start + i for x in run.pictures for i in range(len(x.by_token()))]
        assert placed == np.flatnonzero(run.tokens == PLACEHOLDER).tolist()


def first_batches(path, **overrides):
    stream = Loader(seeing(data__path=path, **overrides)).stream()
    return [stream.batch(number) for number in range(4)]


def test_a_store_gives_the_batches_of_its_files_however_it_was_made(tmp_path, monkeypatch):
    records = list(map(json.loads, pathlib.Path(image_corpus(tmp_path)).read_text().splitlines()))
    for number, own in enumerate((records[:9], [{"text": "words"}], records[9:])):
        write_records(tmp_path / f"part{number}.jsonl", own)
    inputs, store = str(tmp_path / "part*.jsonl"), tmp_path / "store"
    want = first_batches(inputs)

    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 900)
    monkeypatch.setattr(shard, "_COMMIT_BYTES", 900)
    (tmp_path / "20.png").rename(tmp_path / "away")
    with pytest.raises(InputError, match=r"20\.png"):
        prepare(Job([inputs], str(store), shard=2, shards=3))
    (tmp_path / "away").rename(tmp_path / "20.png")
    assert [prepare(Job([inputs], str(store), shard=i, shards=3)) for i in range(3)][-1]["images"] == 24
    np.testing.assert_equal(first_batches(store), want)

    monkeypatch.setattr(image_store, "PACKED_AT_START", 5)
    with pytest.raises(InputError, match="too large to pack"):
        first_batches(store)
    tower = "--config.model.vision.patch_size=2"
    assert main(["prepare", str(store), "--out", str(store), "--config", "smoke", tower]) == 0
    monkeypatch.delattr(image_store, "row_starts")
    np.testing.assert_equal(first_batches(store), want)


def test_an_edited_image_is_a_change_of_data(folder):
    path = write_records(folder / "x.jsonl", [{"text": "a caption", "image": "a.png"}])
    position = Loader(seeing(data__path=path)).stream().position(1)
    (folder / "a.png").write_bytes(encoded(255 - A))
    with pytest.raises(InputError, match=r"content of x\.jsonl has changed"):
        Loader(seeing(data__path=path)).stream(1, position)


def test_images_mix_with_text_and_each_host_reads_its_rows(tmp_path):
    sources = [{"path": image_corpus(tmp_path)}, {"path": str(write_corpus(tmp_path / "words.jsonl"))}]
    stream = Loader(seeing(data__sources=json.dumps(sources))).stream()
    batch, is_text = stream.batch(0), np.array(stream.row_sources(0)) == "words.jsonl"
    assert is_text.sum() == 4 and not batch.grids[is_text].any() and batch.grids[~is_text].any()
    np.testing.assert_array_equal(batch.grids[..., 0] > 0, batch.inputs == PLACEHOLDER)
    np.testing.assert_equal(tuple(stream.batch(0, slice(2, 5))), tuple(x[2:5] for x in batch))


def test_a_model_that_cannot_take_the_images_is_told(tmp_path):
    store = prepare(Job([image_corpus(tmp_path)], str(tmp_path / "store"))) and tmp_path / "store"
    for cfg, message in (
        (config(data__path=store), r"need model\.vision"),
        (seeing(data__path=store, model__vision__media_placeholder_token_id=5), "the tokenizer's, 268"),
        (seeing(data__path=store, train__seq_len=12), r"train\.seq_len: 12 cannot hold an image"),
        (seeing(data__path="images:faces"), "is none of images:digits"),
    ):
        with pytest.raises(InputError, match=message):
            Loader(cfg)


def test_text_alone_needs_no_pillow_and_says_what_it_leaves_out(tmp_path):
    script = "import sys; sys.modules['PIL'] = None; from k3train.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "prepare", image_corpus(tmp_path), "--out", tmp_path / "store"]
    refused, taken = (
        subprocess.run(command + more, capture_output=True, text=True, cwd=ROOT)
        for more in ([], ["--text-only"])
    )
    assert refused.returncode == 2 and "k3train[vision]" in refused.stderr
    assert taken.returncode == 0 and "only its text is read" in " ".join(taken.stderr.split())
    (batch,) = documents.read_documents(find_files([command[4]]), "text")
    assert json.loads((tmp_path / "store/manifest.json").read_text())["documents"] == len(batch.texts) == 24


def test_the_digits_that_are_held_out_are_never_trained_on():
    (digits, *_) = Loader(config("vision")).corpora[0].components
    train, held = (
        [digits.source.row(number) for number in spans.starts // 256]
        for spans in (digits.train, digits.held_out)
    )
    seen, unseen = ({x.patches.tobytes() for run in rows for x in run.pictures} for rows in (train, held))
    assert len(seen | unseen) == 1797 and len(unseen) > 340 and not seen & unseen
    assert BYTES.decode(train[0].tokens[train[0].scored]).startswith("zero[EOS]one[EOS]two[EOS]")


@given(
    st.lists(st.lists(PARTS, min_size=1, max_size=3), min_size=1, max_size=40),
    st.sampled_from([0, 0.01, 0.3, 0.9]),
)
def test_the_same_whole_documents_are_held_out_at_any_row_length(parts, share):
    data = tokenize([Interleaved((f"{i} ", *x)) for i, x in enumerate(([item(5, 5, 1)], *parts))], BYTES)

    def numbers(seq_len):
        source = ImageRows(MemorySource(data, BYTES.eos_id), data.media, ImagePacking(VISION, seq_len, share))
        for spans in source.split(share):
            text = "".join(BYTES.decode(source.row(row).tokens) for row in spans.starts // seq_len)
            *whole, rest = text.split("[EOS]")
            assert not rest
            yield [int(document.split()[0]) for document in whole]

    train, held = numbers(24)
    assert [train, held] == list(numbers(90))
    assert sorted(train + held) == list(range(len(parts) + 1))
    assert train and bool(held) == bool(share) and abs(len(held) - share * (len(parts) + 1)) <= 1


@pytest.mark.parametrize("images", [False, True])
def test_parallel_texts_are_read_without_their_images(folder, images):
    records = [PARALLEL, {"texts": ["words"], "images": []}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "x.parquet")
    for path in (write_records(folder / "x.jsonl", records), str(folder / "x.parquet")):
        (batch,) = documents.read_documents(find_files([path]), "text", images=images)
        assert batch.texts[1] == "words" and (images or batch.texts[0] == "one  two ")
