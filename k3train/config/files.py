"""Where configs come from: presets, Python files, YAML files and command-line overrides."""

import importlib.resources
import itertools
import pathlib
import re
import runpy
from collections.abc import Mapping
from typing import Any, cast

import yaml
from etils import epath
from ml_collections import ConfigDict

from k3train import storage
from k3train.config import code, yaml_text
from k3train.config.parse import key_types, parse, to_dict
from k3train.config.schema import Config
from k3train.config.vision import VisionConfig
from k3train.errors import InputError

FORMAT_VERSION = 1
# Naming one of a pair clears the other, so that it replaces what the file says.
_ALTERNATIVES = (
    ("train.steps", "train.tokens"),
    ("train.steps", "train.epochs"),
    ("train.tokens", "train.epochs"),
    ("train.batch_size", "train.batch_tokens"),
    ("cooldown.steps", "cooldown.tokens"),
    ("data.path", "data.sources"),
)


def presets_folder() -> pathlib.Path:
    try:
        return pathlib.Path(str(importlib.resources.files("k3train.presets")))
    except ModuleNotFoundError:  # A checkout on the path, not installed.
        return pathlib.Path(__file__).parents[2] / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in (presets_folder() / "runs").glob("*.py"))


def base_config(model: str) -> ConfigDict:
    """The defaults with the sizes of `configs/models/MODEL.yaml`: where each preset starts."""
    values = to_dict(Config())
    values["model"] |= read_yaml(str(presets_folder() / "models" / f"{model}.yaml"))
    if (vision := values["model"]["vision"]) is not None:
        values["model"]["vision"] = to_dict(VisionConfig()) | vision
    # Types are left to `parse`, which is stricter than a ConfigDict and reports all errors at once.
    return ConfigDict(values, type_safe=False).lock()


def get_config(preset: str) -> ConfigDict:
    """A preset as a locked ConfigDict: where a config file of your own starts."""
    if preset not in preset_names():
        raise InputError(f"no preset is called {preset!r}; the presets are {', '.join(preset_names())}")
    return runpy.run_path(str(presets_folder() / "runs" / f"{preset}.py"))["get_config"]()


def with_implied(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The values of dotted keys, read if they are a command line's text, and of the keys that they clear."""
    found = {key: override_value(key, x) if isinstance(x, str) else x for key, x in (overrides or {}).items()}
    for given, other in (pair for keys in _ALTERNATIVES for pair in itertools.permutations(keys)):
        if found.get(given) not in (None, [], ()):
            found.setdefault(other, [] if other == "data.sources" else None)
    return found


def load_config(source: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """A checked config from a preset's name, a file's path, a ConfigDict or a dict."""
    if isinstance(source, Config):
        values = to_dict(source)
    elif isinstance(source, ConfigDict | Mapping):
        values = source.to_dict() if isinstance(source, ConfigDict) else dict(source)
    else:
        values = _read(str(source))
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"format_version: this k3train reads {FORMAT_VERSION}, got {version!r}; upgrade it")
    overrides = with_implied(overrides)
    for one, other in _ALTERNATIVES:
        if overrides.get(one) and overrides.get(other):
            raise InputError(f"{other}: give either this or {one}, not both")
    for path, value in overrides.items():
        *sections, name = path.split(".")
        section = values
        for part in sections:
            section[part] = dict(section[part]) if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[name] = value
    if isinstance(train := values.get("train"), dict) and train.get("batch_tokens"):
        # A saved config holds the rows that its tokens came to, which another length outdates.
        outdated = "train.seq_len" in overrides and "train.batch_size" not in overrides
        if outdated or train.get("batch_size") is None:
            values["train"] = {name: value for name, value in train.items() if name != "batch_size"}
    return parse(Config, values)


def to_yaml(config: Config) -> str:
    return yaml_text.dump({"format_version": FORMAT_VERSION, **to_dict(config)})


def override_value(path: str, text: str) -> Any:
    hint = key_types().get(path)
    if text in ("None", "null"):
        return None
    if hint in (str, str | None):
        return text
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    try:
        return yaml_text.load(text)
    except (yaml.YAMLError, ValueError):
        return text


def _read(source: str) -> dict[str, Any]:
    if script := re.fullmatch(r"(.*?\.py)(?::(.*))?", source, re.DOTALL):
        return _read_python(script[1], script[2])
    if source.lower().endswith((".yaml", ".yml", ".json")):
        return read_yaml(source)
    if source in preset_names():
        return get_config(source).to_dict()
    raise InputError(
        f"--config {source}: neither a .py or .yaml file nor one of the presets ({', '.join(preset_names())})"
    )


def _read_python(path: str, argument: str | None) -> dict[str, Any]:
    if not pathlib.Path(path).is_file():
        raise InputError(f"{path}: no such config file")
    try:
        function = runpy.run_path(path).get("get_config")
        if function is None or function is get_config:
            raise InputError("it defines no get_config()")
        config = function() if argument is None else function(argument)
    except Exception as error:
        raise code.failure(path, error) from error
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{path}: get_config() must return a ConfigDict, not {type(config).__name__}")
    return config.to_dict() if isinstance(config, ConfigDict) else config


def _start_of(file: epath.Path) -> bytes:
    with file.open("rb") as stream:
        return cast(bytes, stream.read(yaml_text.MAX_BYTES + 1))


def read_yaml(path: str) -> dict[str, Any]:
    file = storage.as_path(path)
    try:
        values = yaml_text.load(storage.retry(file, lambda: _start_of(file)))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot read this config file: {error.strerror or 'not found'}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not a YAML config: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: must hold a mapping of sections, such as a run's own config.yaml")
    return values
