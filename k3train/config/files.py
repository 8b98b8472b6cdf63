"""Where configs come from: presets, Python files, YAML files and command-line overrides."""

import importlib.resources
import itertools
import pathlib
import re
import runpy
import traceback
from collections.abc import Mapping
from typing import Any

import yaml
from ml_collections import ConfigDict

from k3train import storage
from k3train.config.parse import key_types, parse, to_dict
from k3train.config.schema import Config
from k3train.config.vision import VisionConfig
from k3train.errors import InputError

FORMAT_VERSION = 1


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, which YAML 1.1 does not, and refuses a key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name.value} is set twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


# YAML 1.1 reads 0100 as octal and 1:30 as 90.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: _decimal(node.value))


def _decimal(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[-+]?\d+(_\d+)*", text) else text


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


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


def load_config(source: Any, overrides: Mapping[str, str] | None = None) -> Config:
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
    overrides = dict(overrides or {})
    for given, other in itertools.permutations(("train.steps", "train.tokens")):
        if overrides.get(given, "None") not in ("None", "null"):  # It replaces the file's length.
            overrides.setdefault(other, "None")
    for given, other, nothing in (("data.path", "data.sources", "[]"), ("data.sources", "data.path", "None")):
        if overrides.get(given, "None") not in ("None", "null", "[]", "()"):  # It replaces the file's data.
            overrides.setdefault(other, nothing)
    for path, text in overrides.items():
        *sections, name = path.split(".")
        section = values
        for part in sections:
            section[part] = dict(section[part]) if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[name] = override_value(path, text)
    return parse(Config, values)


def to_yaml(config: Config) -> str:
    return yaml.dump({"format_version": FORMAT_VERSION, **to_dict(config)}, Dumper=_Dumper, sort_keys=False)


def override_value(path: str, text: str) -> Any:
    hint = key_types().get(path)
    if text in ("None", "null"):
        return None
    if hint in (str, str | None):
        return text
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    try:
        return yaml.load(text, _Loader)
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
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{path}: get_config() must return a ConfigDict, not {type(config).__name__}")
    return config.to_dict() if isinstance(config, ConfigDict) else config


def read_yaml(path: str) -> dict[str, Any]:
    file = storage.as_path(path)
    try:
        values = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"{path}: cannot read this config file: {error.strerror or 'not found'}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not a YAML file: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: must hold a mapping of sections, such as a run's own config.yaml")
    return values
