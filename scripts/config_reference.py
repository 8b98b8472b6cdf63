"""Writes docs/config.md from the config's dataclasses. A test checks that the page is current."""

import dataclasses
import pathlib
import typing
from collections.abc import Iterator

from k3train.config.files import FORMAT_VERSION, get_config, load_config, preset_names
from k3train.config.parse import describe
from k3train.config.schema import Config
from k3train.planning.counts import active_params, total_params

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "config.md"

INTRODUCTION = f"""# Config reference

<!-- Written by scripts/config_reference.py. Edit that, or the dataclasses in k3train/config. -->

`--config` takes a preset's name, a YAML file such as a run's own `config.yaml`, or a Python file:

```python
import k3train


def get_config():
    config = k3train.get_config("tiny")
    config.data.path = "my_corpus/"
    config.train.steps = 2000
    return config
```

`file.py:arg` passes `get_config` a string. Any key can be overridden, as in `--config.train.steps=20` or
`--config.model.full_attn_layers="(2, 4)"`; a list is replaced whole. Every wrong key, type, range and
combination is reported at once, with exit code 2. The data and the number of devices are checked next, before
anything compiles.

Counts of tokens and steps may be written `1e4`, `10k`, `300M`, `2.5B` or `15T`, which are powers of ten. Any
integer may be written `8Ki` or `4Mi`, which are powers of two. `train.seq_len=8k` could be either, and is
refused. So is a flag that the run would never read, such as `--config.rl.group_size` in pretraining.

A YAML file has at most 1 MiB, 32 levels and 100,000 values, counting what its aliases stand for.
It may leave keys out, and they then take the defaults below, which for `model` are K3's sizes. Its
`format_version` is {FORMAT_VERSION}.
"""


def presets() -> Iterator[str]:
    yield "## Presets\n\n| Preset | Parameters | Active | Batch | For |\n|---|--:|--:|--:|---|"
    for name in sorted(preset_names(), key=lambda name: total_params(load_config(name).model)):
        config = load_config(get_config(name))
        purpose = (PAGE.parents[1] / "configs" / "runs" / f"{name}.py").read_text()[3:].split(":")[0]
        sizes = f"{total_params(config.model):,} | {active_params(config.model):,}"
        ends = (config.stage(index).train for index in (0, len(config.spans) - 1))
        batch = " to ".join(dict.fromkeys(f"{x.batch_size:,} x {x.seq_len:,}" for x in ends))
        yield f"| `{name}` | {sizes} | {batch} | {purpose} |"


def section(cls: type, title: str, prefix: str) -> Iterator[str]:
    yield f"\n## {title}\n\n{cls.__doc__}\n\n| Key | Default | Allowed | Meaning |\n|---|---|---|---|"
    hints, nested = typing.get_type_hints(cls), []
    for field in dataclasses.fields(cls):
        hint, path = hints[field.name], prefix + field.name
        if dataclasses.is_dataclass(hint):
            nested.append((hint, f"`{path}`", f"{path}."))
            continue
        items = [item for item in typing.get_args(hint) if dataclasses.is_dataclass(item)]
        items = [] if prefix == "stages[i]." else items  # Those have tables of their own.
        inner = f"{path}[i]" if typing.get_origin(hint) is tuple else path
        nested += [(item, f"`{inner}`", f"{inner}.") for item in items]
        words = {"least": "at least", "most": "at most", "above": "above", "below": "below"}
        bounds = [
            f"{word} {field.metadata[name]}"
            for name, word in words.items()
            if field.metadata[name] is not None
        ]
        default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
        yield f"| `{path}` | {default} | {'; '.join([describe(hint), *bounds])} | {field.metadata['doc']} |"
    for arguments in nested:
        yield from section(*arguments)


def page() -> str:
    return "\n".join([INTRODUCTION, *presets(), *section(Config, "Top level", "")]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
