"""A harness from its YAML file, which lists modules and their options."""

import pathlib
from typing import Any

from k3train.agents.harness import aids, context, interfaces, mcp_tools
from k3train.agents.harness.base import Interface, Module
from k3train.config import code
from k3train.config.files import presets_folder, read_yaml
from k3train.errors import InputError

MODULES: dict[str, type[Module]] = {
    "functions": interfaces.Functions,
    "dispatcher": interfaces.Dispatcher,
    "command_line": interfaces.CommandLine,
    "truncate": context.Truncate,
    "summarise": context.Summarise,
    "drop_results": context.DropResults,
    "system": aids.System,
    "skills": aids.Skills,
    "memory": aids.Memory,
    "subagents": aids.Subagents,
    "mcp": mcp_tools.Mcp,
}
VARIED = ("direct", "terminal", "delegating")
VERSION = 1


def assemble(harness: list[dict[str, Any]]) -> list[Module]:
    """Each item maps one module's name to its options."""
    modules = []
    for [(name, options)] in (item.items() for item in harness):
        if name not in MODULES and not code.is_code(name):
            raise InputError(f"{name} is neither {code.FORM} nor one of {', '.join(MODULES)}")
        with code.blaming(name, name):
            modules.append((MODULES.get(name) or code.resolve(name))(**options))
        if not isinstance(modules[-1], Module):
            raise InputError(f"{name} must be a subclass of k3train.agents.Module")
    if sum(isinstance(module, Interface) for module in modules) > 1:
        raise InputError("a harness may have only one interface to its tools")
    return modules


def read_harness(name: str) -> list[dict[str, Any]]:
    """A shipped one or a file, checked. Users' files of modules are found beside it."""
    shipped = {path.stem: path for path in sorted((presets_folder() / "harnesses").glob("*.yaml"))}
    path = shipped.get(name, pathlib.Path(name))
    if path.suffix not in (".yaml", ".yml") or not path.is_file():
        raise InputError(f"The harness {name} is neither a YAML file nor one of {', '.join(shipped)}.")
    values, harness = read_yaml(str(path)), []
    if (
        values.pop("version", VERSION) != VERSION
        or list(values) != ["modules"]
        or not isinstance(values["modules"], list)
    ):
        raise InputError(f"{path}: must have only the list `modules`, and perhaps `version: {VERSION}`.")
    for item in values["modules"]:
        pairs = list(item.items()) if isinstance(item, dict) else [(item, None)]
        if (
            len(pairs) != 1
            or not isinstance(key := pairs[0][0], str)
            or not isinstance(pairs[0][1] or {}, dict)
        ):
            raise InputError(f"{path}: a module is a name, or `name: {{OPTIONS}}`; got {item!r:.80}")
        is_file = key.rpartition(":")[0].endswith(".py")
        harness.append({code.absolute(str(path.parent / key)) if is_file else key: pairs[0][1] or {}})
    try:
        assemble(harness)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return harness
