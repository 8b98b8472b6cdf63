"""YAML as people write configs, within limits that keep a small file from costing much."""

import re
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 100_000


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, which YAML 1.1 does not, and refuses a key given twice."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = self._values = self._deepest = 0
        self._extents: dict[yaml.Node | None, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """An alias counts as all that it stands for."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)

        def reach(values: int, depth: int) -> None:
            self._values, self._deepest = self._values + values, max(self._deepest, self._depth + depth)
            if self._deepest > MAX_DEPTH:
                raise yaml.MarkedYAMLError(problem=f"it is nested over {MAX_DEPTH} deep", problem_mark=mark)
            if self._values > MAX_VALUES:
                problem = f"it holds over {MAX_VALUES:,} values, counting what its aliases stand for"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

        if is_alias:
            node = super().compose_node(parent, index)
            reach(*self._extents.get(node, (0, MAX_DEPTH)))  # One that is not finished contains itself.
            return node
        values, deepest, self._deepest = self._values, self._deepest, 0
        reach(1, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._extents[node] = self._values - values, self._deepest - self._depth
        self._deepest = max(self._deepest, deepest)
        return node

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


def load(text: str | bytes) -> Any:
    """Raises `yaml.YAMLError` or `ValueError`."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
    return yaml.load(text, _Loader)


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)
