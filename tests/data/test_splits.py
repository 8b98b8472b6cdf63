"""A data set's splits, against the `datasets` library and a stand-in for the hub."""

import hashlib
import http.server
import json
import pathlib
import threading
import urllib.parse

import datasets
import pytest
from datasets.data_files import SPLIT_KEYWORDS, DataFilesDict, get_data_patterns
from huggingface_hub import constants

from k3train import storage
from k3train.cli.main import main
from k3train.config.data import DataConfig
from k3train.data.formats import split_names
from k3train.data.formats.splits import files_to_score, find_splits
from k3train.data.loader import Loader
from k3train.data.loader.corpus import Corpus
from k3train.errors import InputError
from tests.data.test_conversations import chat, config, lines
from tests.data.test_faults_splits import BYTES, sides, write
from tests.vision.test_documents import image_corpus, seeing

CARD = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/a*, en/b.jsonl]
  - split: dev
    path: en/c.jsonl
  - split: test
    path: en/d*
- config_name: de
  data_dir: de
dataset_info: {}
---
# A card
"""
CARD_FILES = "en/a1.jsonl en/a2.jsonl en/b.jsonl en/c.jsonl en/d.jsonl de/train.jsonl de/test.jsonl"


def folder(root, names, card=None):
    for name in names.split():
        write(root / name, [f"{name}, document {i}" for i in range(3)])
    if card is not None:
        (root / "README.md").write_bytes(card.encode())
    return root


def found(root, *inputs):
    own = find_splits([f"{root}{suffix}" for suffix in inputs or [""]])
    return [" ".join(file.path.removeprefix(f"{root}/") for file in files) for files in own]


def test_the_keywords_are_the_library_s():
    assert {
        word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words
    } == split_names.KEYWORDS


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/test-00000-of-00001.jsonl",
        "train.jsonl valid.jsonl test.jsonl",
        "wiki.train.raw wiki.valid.raw wiki.test.raw",
        "en/c4-train.00000.json en/c4-validation.00000.json",
        "train/a.jsonl train/a-test-b.jsonl dev/a.jsonl evaluation/a.jsonl",
        "my_training_1.jsonl my_training_2.jsonl val0.jsonl stats.json",
        "contest.jsonl trainers.jsonl device.jsonl",
    ],
)
def test_names_give_the_splits_that_the_library_finds(tmp_path, names):
    root = folder(tmp_path / "set", names, "# A card")
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(root)), str(root))
    want = [sorted(set(theirs.get(split, []))) for split in ("train", "validation")]
    assert [[file.path for file in own] for own in find_splits([str(root)])] == want


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("a.txt b.txt c.txt train.txt", "a.txt b.txt c.txt train.txt", ""),
        ("a.py b.py c.py test_a.py train.py", "a.py b.py c.py test_a.py train.py", ""),
        ("0.jsonl 1.jsonl test.jsonl val.jsonl", "0.jsonl 1.jsonl", "val.jsonl"),
        ("train/a.jsonl test.jsonl LICENSE set.py", "train/a.jsonl", ""),
        ("test.txt", "test.txt", ""),
        ("README.md", "README.md", ""),
        ("a.md marathon-training.txt", "a.md marathon-training.txt", ""),
        ("a.py train-of-thought.py", "a.py train-of-thought.py", ""),
        ("a.py b.py requirements-dev.txt", "a.py b.py requirements-dev.txt", ""),
        ("a.txt dev.txt test-tube.txt", "a.txt test-tube.txt", "dev.txt"),
        ("a/README.md a/b.py", "a/README.md a/b.py", ""),
        ("train/test-tube.txt train/test.py", "train/test-tube.txt train/test.py", ""),
    ],
)
def test_a_folder_of_documents_loses_none_to_an_incidental_name(tmp_path, names, train, validation):
    assert found(folder(tmp_path / "set", names)) == [train, validation]


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("Train.csv Valid.csv Test.csv", "Train.csv", "Valid.csv"),
        ("training/train.csv training/val.csv training/test.csv", "training/train.csv", "training/val.csv"),
        ("train/x-train.csv train/x-test.csv val/a.csv", "train/x-train.csv", "val/a.csv"),
        ("train_test/train.csv train_test/test.csv", "train_test/train.csv", ""),
        ("a.txt b.txt w.train.raw w.valid.raw w.test.raw", "a.txt b.txt w.train.raw", "w.valid.raw"),
        ("a.md x.train.en x.test.en", "x.train.en", ""),
        ("a.md train-0-of-1.csv", "train-0-of-1.csv", ""),
        ("a/README.md a/data/b.jsonl c/LICENSE c/d.csv", "a/data/b.jsonl c/d.csv", ""),
    ],
)
def test_neither_a_test_split_nor_a_card_is_trained_on(tmp_path, names, train, validation):
    assert found(folder(tmp_path / "set", names)) == [train, validation]


def test_a_card_is_a_sign_of_a_data_set_and_a_plain_readme_is_not(tmp_path):
    assert found(folder(tmp_path, "a.md x-train.txt", "# Notes")) == ["a.md x-train.txt", ""]
    assert found(folder(tmp_path, "", "---\nlicense: mit\n---\n")) == ["x-train.txt", ""]


def test_a_data_set_of_only_a_test_split_is_refused(tmp_path):
    with pytest.raises(InputError, match="only test.*#split=all"):
        found(folder(tmp_path, "data/test-00000-of-00001.parquet", "# A card"))


def expanded(root, pattern):
    return [f"/{path.relative_to(root)}" for path in sorted(root.glob(pattern))]


@pytest.mark.parametrize(
    ("names", "card", "pattern"),
    [
        ("corpus.jsonl valid.jsonl test.jsonl", None, "*"),
        ("train/a.jsonl validation/a.jsonl test/a.jsonl", None, "*/*"),
        ("train/a.jsonl train/b.jsonl dev/a.jsonl dev/b.jsonl test/a.jsonl test/b.jsonl", None, "*"),
        (CARD_FILES, CARD, "*"),
    ],
    ids=range(4),
)
def test_what_a_shell_expands_has_the_splits_of_its_folder(tmp_path, names, card, pattern):
    root = folder(tmp_path / "set", names, card)
    assert found(root, *expanded(root, pattern)) == found(root) and found(root)[1]


def test_several_inputs_keep_their_order_and_their_own_splits(tmp_path):
    folder(tmp_path / "set", CARD_FILES, CARD)
    folder(tmp_path, "z.jsonl train.jsonl test.jsonl")
    want = "z.jsonl set/en/a1.jsonl set/en/a2.jsonl set/en/b.jsonl train.jsonl"
    assert found(tmp_path, "/z.jsonl", "/set", "/test.jsonl", "/train.jsonl") == [want, "set/en/c.jsonl"]
    assert found(tmp_path, "/train.jsonl", "/z.jsonl", "/test.jsonl#split=all")[0].count(" ") == 2


def test_globs_and_what_a_shell_makes_of_them(tmp_path):
    root = folder(tmp_path, "train-0.jsonl validation-0.jsonl test-0.jsonl", "# A card")
    for inputs in (["/*"], ["/*.jsonl"], expanded(root, "*")):
        assert found(root, *inputs) == ["train-0.jsonl", "validation-0.jsonl"]
    assert found(root, "/test-0.jsonl") == found(root, "/test*") == ["test-0.jsonl", ""]
    assert found(root, "#split=all") == ["README.md test-0.jsonl train-0.jsonl validation-0.jsonl", ""]
    assert found(root, "#split=train+validation") == ["train-0.jsonl validation-0.jsonl", ""]


@pytest.mark.parametrize("saved_as", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")])
def test_a_card_s_configs_decide(tmp_path, saved_as):
    root = folder(tmp_path, CARD_FILES, saved_as)
    assert found(root) == ["en/a1.jsonl en/a2.jsonl en/b.jsonl", "en/c.jsonl"]
    assert found(root, "#config=de") == ["de/train.jsonl", ""]
    assert found(root, "#config=de#split=test") == ["de/test.jsonl", ""]
    assert [file.path for file in files_to_score(str(root))] == [f"{root}/en/c.jsonl"]


def test_the_only_config_that_was_downloaded_is_used(tmp_path):
    assert found(folder(tmp_path, "de/train.jsonl de/test.jsonl", CARD)) == ["de/train.jsonl", ""]


@pytest.mark.parametrize(
    ("card", "suffix", "message"),
    [
        (CARD, "#config=fr", "no files of a config 'fr'.*one of: en, de"),
        (CARD, "#split=extra", "no split 'extra', only train, dev, test"),
        (CARD.replace("  default: true\n", ""), "", "several configs and no default"),
        (CARD.replace("split: train", "split: train_sft"), "", "no split 'train'.*#split="),
        ("---\nconfigs:\n- config_name: a\n  data_files: [{split: test, path: en/*}]\n---", "", "only test"),
        ("---\nconfigs: [1]\n---", "", "`configs` of its README.md"),
        ("---\nconfigs: " + "[" * 5000 + "\n---", "", "nested"),
    ],
    ids=range(7),
)
def test_what_is_ambiguous_is_refused(tmp_path, card, suffix, message):
    with pytest.raises(InputError, match=message):
        found(folder(tmp_path, CARD_FILES, card), suffix)


def test_what_save_to_disk_wrote(tmp_path):
    texts = {split: [f"{split} document {i}" for i in range(9)] for split in ("train", "validation", "test")}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": x}) for name, x in texts.items()})
    saved.save_to_disk(tmp_path / "set")
    root = tmp_path / "set"
    assert found(root, *expanded(root, "*/*.arrow")) == found(root)
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("set/train/cache-*.arrow"))
    assert list(map(sorted, sides(tmp_path / "set"))) == [texts["train"], texts["validation"]]
    assert sorted(sides(tmp_path / "set/test", held_out=0)[0]) == texts["test"]
    for path, pattern in ((root, "*"), (root, "*/*"), (root / "train", "*")):
        assert found(path, *expanded(path, pattern)) == found(path)


def test_conversations_have_splits(tmp_path):
    for split in ("train", "validation", "test"):
        (tmp_path / f"{split}.jsonl").write_text(lines(chat(f"#{split} {i}#") for i in range(4)))
    data = Loader(config(objective="sft", train__seq_len=2048, data__path=tmp_path))
    (rows,) = data.corpora[0].held_out(seq_len=2048, batch_size=1, batches=1).values()
    for split, batch in (("train", data.stream().batch(0)), ("validation", rows.batch(0))):
        assert set(BYTES.decode(batch.inputs[0]).split("#")[1::2]) == {f"{split} {i}" for i in range(4)}


def test_images_have_splits_as_files_and_in_a_store(tmp_path):
    (root := tmp_path / "set").mkdir()
    records = (source := pathlib.Path(image_corpus(root))).read_text().splitlines(keepends=True)
    source.unlink()
    for split, own in {"train": records[:12], "validation": records[12:17], "test": records[17:]}.items():
        (root / f"{split}.jsonl").write_text("".join(own))
    command = ["prepare", str(root), "--out", str(tmp_path / "store"), "--config=smoke"]
    assert main([*command, "--config.model.vision.patch_size=2"]) == 0
    assert list(tmp_path.glob("store/validation/rows/*.json"))
    seen = []
    for path in (root, tmp_path / "store"):
        corpus = Loader(seeing(data__path=path)).corpora[0]
        (item,), (scored,) = corpus.components, corpus.eval_sets
        assert (item.source.documents, item.held_out.size, scored.source.documents) == (12, 0, 5)
        seen.append((item.source.fingerprint, scored.source.fingerprint))
    assert seen[0] == seen[1]


def test_a_store_made_in_shards_keeps_the_validation_split_apart(tmp_path, capsys):
    root, out = folder(tmp_path / "set", "train-0.jsonl train-1.jsonl val.jsonl test.jsonl"), tmp_path / "out"
    for shard in ("1/2", "0/2", "0/2"):
        capsys.readouterr()
        assert main(["prepare", str(root), "--out", str(out), "--shard", shard, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["validation"]["documents"] == 3
    assert sides(out) == sides(root)
    assert sorted(sides(f"{out}#split=validation", held_out=0)[0]) == sides(root)[1]
    with pytest.raises(InputError, match="holds only train and validation"):
        sides(f"{out}#split=test")


class Hub(http.server.BaseHTTPRequestHandler):
    """The requests that `huggingface_hub` makes, for the one data set `owner/set`."""

    COMMIT = "a" * 40

    def do_GET(self):
        path, root = urllib.parse.unquote(self.path.partition("?")[0]), self.server.root
        files = {str(x.relative_to(root)): x.read_bytes() for x in root.rglob("*") if x.is_file()}
        status, headers, body = 200, {"X-Repo-Commit": self.COMMIT}, b""
        if self.server.status:
            status = self.server.status
        elif "/owner/set" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path:
            body = files[name := path.partition(f"{self.COMMIT}/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.server.asked.add(name)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "owner/set", "sha": self.COMMIT}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked, server.status = folder(tmp_path / "set", CARD_FILES, CARD), set(), None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads HF_ENDPOINT and the like once, when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_data_set_on_the_hub_equals_its_folder_and_only_what_is_needed_is_fetched(hub, tmp_path):
    assert sides("hf://datasets/owner/set") == sides(hub.root)
    assert hub.asked == {"README.md", "en/a1.jsonl", "en/a2.jsonl", "en/b.jsonl", "en/c.jsonl"}
    for suffix in ("#config=de", "/de", "/en/a*.jsonl", "/en/d.jsonl"):
        want = sides(f"{hub.root}{suffix}", held_out=0)
        assert sides(f"hf://datasets/owner/set@main{suffix}", held_out=0) == want
    assert main(["prepare", "hf://datasets/owner/set", "--out", str(tmp_path / "store")]) == 0
    assert sides(tmp_path / "store") == sides(hub.root)


def test_without_the_hub_a_downloaded_data_set_still_opens(hub):
    hub.status = 503
    with pytest.raises(storage.Unavailable):
        sides("hf://datasets/owner/set")
    hub.status = None
    want = sides("hf://datasets/owner/set")
    hub.status = 503
    assert sides("hf://datasets/owner/set") == want


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("datasets/owner/other", "no such data set"),
        ("datasets/owner/set/fr", "does not exist"),
        ("owner/set", "is not hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_name_on_the_hub_is_bad_input(hub, path, message):
    with pytest.raises(InputError, match=message):
        Corpus(DataConfig(path=f"hf://{path}"), 272)
