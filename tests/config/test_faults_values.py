"""Numbers as people write them are read, and a small file cannot cost much."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.config.files import load_config, to_yaml
from k3train.errors import InputError

NESTED = "train: " + "[" * 5000 + "]" * 5000
ALIASES = (
    "a0: &a0 [x, x]\n"
    + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    + "train: {steps: *a11}\n"
)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("tokens", "10k", 10_000),
        ("tokens", "2.5B", 2_500_000_000),
        ("tokens", "1.1T", 1_100_000_000_000),
        ("tokens", "300M", 300_000_000),
        ("steps", "1e4", 10_000),
        ("steps", "50K", 50_000),
        ("seq_len", "8Ki", 8192),
    ],
)
def test_counts_are_read_from_flags_and_files(tmp_path, key, text, value):
    (tmp_path / "run.yaml").write_text(f"train: {{{key}: {text}}}")
    for config in (load_config("tiny", {f"train.{key}": text}), load_config(tmp_path / "run.yaml")):
        assert getattr(config.train, key) == value


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("train.seq_len", "8k", "write 8192 or 8000"),
        ("train.steps", "1.5", "an integer"),
        ("train.steps", "1.0005k", "an integer"),
        ("recovery.step_timeout", "10m", "a finite number"),
    ],
)
def test_a_count_that_is_unclear_is_refused(key, text, message):
    with pytest.raises(InputError, match=f"{key}.*{message}"):
        load_config("tiny", {key: text})


@pytest.mark.parametrize("text", [NESTED, ALIASES, "a: &a [*a]", "#" * 2**21], ids=range(4))
def test_costly_yaml_is_refused(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    command = [sys.executable, "-m", "k3train", "train", "--check", "--config", str(tmp_path / "run.yaml")]
    limited = ["sh", "-c", 'ulimit -v 4000000; ulimit -t 20; exec "$@"', "sh", *command]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 2 and "run.yaml" in done.stderr and "Traceback" not in done.stderr


def test_a_flag_nested_too_deeply_is_refused():
    with pytest.raises(InputError, match="data.sources"):
        load_config("tiny", {"data.sources": "[" * 5000 + "]" * 5000})


@given(st.integers(1, 64), st.sampled_from([16, 48, 256]))
def test_a_batch_in_tokens_is_that_batch_in_rows(tmp_path_factory, rows, length):
    config = load_config("tiny", {"train.batch_tokens": rows * length, "train.seq_len": length})
    assert config.train.batch_size == config.stage(0).train.batch_size == rows
    (path := tmp_path_factory.getbasetemp() / "saved.yaml").write_text(to_yaml(config))
    assert load_config(path) == config
    assert load_config(path, {"train.seq_len": length // 2}).train.batch_size == 2 * rows
    assert load_config(path, {"train.batch_size": 5}).train.batch_size == 5


def test_stages_keep_a_batch_in_tokens_as_rows_grow():
    stages = (
        "[{steps: 2, seq_len: 64}, {steps: 2, seq_len: 256}, {steps: 2, batch_size: 3}, {batch_tokens: 512}]"
    )
    config = load_config("tiny", {"stages": stages, "train.batch_tokens": "1Ki", "train.seq_len": "128"})
    assert [config.stage(index).train.batch_size for index in range(4)] == [16, 4, 3, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train.batch_tokens": "4M", "train.seq_len": "8192"}, "such as .*4194304"),
        ({"train.batch_tokens": "4Ki", "train.batch_size": "3"}, "either this or train.batch_size"),
        ({"train.batch_tokens": "4Ki", "train.seq_len": "64", "train.batch_size": "8"}, "either this or"),
    ],
)
def test_a_batch_in_tokens_is_never_rounded_or_overruled(flags, message):
    with pytest.raises(InputError, match=f"train.batch_tokens.*{message}"):
        load_config("tiny", flags)
