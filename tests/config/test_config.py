import dataclasses
import runpy
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import k3train
from k3train.cli.main import COMMANDS, main
from k3train.config.files import load_config, preset_names, to_yaml
from k3train.config.parse import key_types
from k3train.errors import InputError
from tests.conftest import ROOT
from tests.toys import config


def errors(source="smoke", **overrides):
    with pytest.raises(InputError) as caught:
        config(source, **overrides)
    return str(caught.value)


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_survives_being_written_and_read(preset, tmp_path):
    original = load_config(preset, {"data.tokenizer": "1e5"})
    (tmp_path / "config.yaml").write_text(to_yaml(original))
    assert load_config(tmp_path / "config.yaml") == original


def test_all_errors_come_at_once():
    message = errors(
        train__stepz=3,
        train__peak_lr=1,
        model__hidden_size=True,
        optimizer__name="sgd",
        optimizer__peak_lr=".nan",
        checkpoint__keep=0,
        train__microbatches=3,
        model__num_experts_per_token=9,
    )
    assert len(message.splitlines()) == 9
    for part in (
        "train.stepz: no such key; did you mean train.steps?",
        "did you mean optimizer.peak_lr?",
        "model.hidden_size: must be an integer, got True",
        "optimizer.name: must be muon or adamw",
        "optimizer.peak_lr: must be a finite number",
        "checkpoint.keep: must be at least 1",
        "train.batch_size: 8 must be a multiple of train.microbatches (3)",
        "model.num_experts_per_token: 9 is more than",
    ):
        assert part in message


def test_leading_zeros_are_not_octal():
    assert config(train__steps="0100").train.steps == 100


def test_a_bad_key_causes_no_complaints_about_its_default():
    assert len(errors(model__num_experts="many", mesh__expert=3, train__batch_size=6).splitlines()) == 2


@pytest.mark.parametrize(
    "overrides",
    [
        {"model__full_attn_layers": "(0, 2)"},
        {"model__full_attn_layers": "[2, 2]"},
        {"model__first_k_dense_replace": 5},
        {"model__gate_lower_bound": -6},
        {"train__stop_step": 21},
        {"mesh__expert": 3, "train__batch_size": 6},
        {"mesh__context": 3},
        {"mesh__context": 32},
        {"mesh__stage": 4},
        {"mesh__interleave": 2},
        {"mesh__in_flight": 3, "mesh__stage": 2},
        {"optimizer__momentum": 0.5, "optimizer__name": "adamw"},
        {"optimizer__decay_fraction": 0.5},
        {"compute__saved_activations": "fp8", "compute__remat": "none"},
        {"optimizer__qk_clip": 5, "model__full_attn_layers": "()"},
        {"optimizer__final_lr_fraction": 0.5, "optimizer__schedule": "wsd", "optimizer__decay_fraction": 0},
        {"optimizer__peak_lr": 10**400},
        {"train__steps": "1:30"},
        {"objective": "dance"},
    ],
)
def test_refused_by_name(overrides):
    assert f"  {next(iter(overrides)).replace('__', '.')}: " in errors(**overrides)


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5), st.lists)


@given(st.dictionaries(st.sampled_from(sorted(key_types())), VALUES.map(str) | st.text(), max_size=3))
def test_any_override_is_taken_or_refused_cleanly(overrides):
    try:
        parsed = load_config("smoke", overrides)
    except InputError as error:
        assert any(key in str(error) for key in overrides)
    else:
        assert load_config(parsed) == parsed


def test_a_python_file_starts_from_a_locked_preset_and_takes_an_argument(tmp_path):
    with pytest.raises(AttributeError, match="stepz"):
        k3train.get_config("smoke").train.stepz = 1
    path = tmp_path / "my run.py"
    path.write_text(
        "import k3train\ndef get_config(steps):\n    config = k3train.get_config('smoke')\n"
        "    config.train.steps = int(steps)\n    return config\n"
    )
    smoke = config()
    assert load_config(f"{path}:7") == dataclasses.replace(
        smoke, train=dataclasses.replace(smoke.train, steps=7)
    )
    assert f"{path}, line 4: ValueError" in errors(f"{path}:seven")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(tmp_path, encoding):
    (tmp_path / "RUN.YML").write_bytes("optimizer:\r\n  peak_lr: 3e-4\r\n".encode(encoding))
    assert load_config(tmp_path / "RUN.YML").optimizer.peak_lr == 3e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2\n", "line 3: steps is set twice"),
        ("train: [1\n", "line 2"),
        ("train: 3\n", "train: must be a mapping"),
        ("", "must hold a mapping"),
        ("format_version: 2\n", "format_version"),
    ],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert message in errors(tmp_path / "run.yaml")


def test_the_command_line_exits_2_and_writes_nothing(tmp_path, capsys):
    arguments = ["--workdir", str(tmp_path / "run"), "--config.train.steps", "-1", "--config.nope=1"]
    assert main(["train", "--config", "smoke", *arguments]) == 2
    output = capsys.readouterr()
    assert "train.steps" in output.err and "nope" in output.err and not output.out
    assert not list(tmp_path.iterdir())
    assert main(["bench", "--config", "smok"]) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example_without_importing_jax(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "k3train", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=ROOT)
    assert f"example:\n  k3train {command}" in result.stdout
    assert " jax" not in result.stderr


def test_the_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/config_reference.py"
