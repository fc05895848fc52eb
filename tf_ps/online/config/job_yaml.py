"""A job file's YAML, within stated limits."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

# With every alias written out.
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 50_000, 50
MAX_VALUE_LENGTH = 1 << 16


class _PastLimit(yaml.MarkedYAMLError):
    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read 1e-3 as text, and let a repeated key replace the first."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, _Size] = {}  # of the nodes that are complete
        self._values = self._characters = self._depth = self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts as it goes, since nine lines of aliases can stand for a billion values."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._sizes:
                raise _PastLimit("an alias is inside its own anchor", event.start_mark)
            self._count(self._sizes[node], event)
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(_Size(1, len(getattr(event, "value", "")), 1), event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = _Size(
            self._values - values, self._characters - characters, self._deepest - self._depth
        )
        self._deepest = max(deepest, self._deepest)
        return node

    def _count(self, size: _Size, event: yaml.Event) -> None:
        self._values += size.values
        self._characters += size.characters
        self._deepest = max(self._deepest, self._depth + size.depth)
        for found, limit, what in (
            (self._deepest, MAX_DEPTH, "levels of nesting"),
            (self._values, MAX_VALUES, "values, with its aliases written out"),
            (self._characters, MAX_BYTES, "characters, with its aliases written out"),
            (len(getattr(event, "value", "")), MAX_VALUE_LENGTH, "characters in one value"),
        ):
            if found > limit:
                problem = f"a job file may have at most {limit:,} {what}"
                raise _PastLimit(problem, event.start_mark)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` is there twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _day_or_text(self, node: Any) -> Any:
        """A day that no calendar has is then refused with its key."""
        try:
            return self.construct_yaml_timestamp(node)
        except ValueError:
            return node.value


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader._day_or_text)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ValueError(
            f"{path} does not exist. `tf-ps online --init {path}` writes one."
        ) from None
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a job file.")
    try:
        raw = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Indent with spaces, and put text that starts with % or has ': ' in quotes."
        hint = "Remove one." if "twice" in str(error.problem) else hint
        hint = "Simplify it." if isinstance(error, _PastLimit) else hint
        raise ValueError(f"{path}, line {line}: {error.problem}. {hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path} is not YAML in UTF-8: {error}") from None
    except (AttributeError, LookupError, OverflowError):  # from PyYAML, for such as `!!bool x`
        raise ValueError(f"{path} has a value that does not suit its type. Quote it.") from None
    if not isinstance(raw, dict):
        raise ValueError(f"{path} has no keys. `tf-ps online --init FILE` writes an example.")
    return raw
