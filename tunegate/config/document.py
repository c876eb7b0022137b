"""YAML as plain values that remember their lines.

Every scalar but null stays text, and the schema converts it. So `1e-3` is a number where one is wanted,
and a column called `no` or `007` keeps its name.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import yaml

from tunegate.errors import InputError

MAX_VALUES = 20_000
MAX_DEPTH = 32
Key = tuple[str | int, ...]


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    _values: int = 0

    @classmethod
    def parse(cls, text: str | bytes, name: str) -> Self:
        document = cls(name)
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise InputError(_syntax_problem(name, error)) from None
        except yaml.YAMLError:
            raise InputError(f"{name}: not UTF-8 text. Save it as UTF-8.") from None
        except RecursionError:
            raise document._too_large() from None
        document.value = None if node is None else document._convert(node, (), 0)
        return document

    def _convert(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._too_large()
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise InputError(f"{self.name}:{node.start_mark.line + 1}: tags such as {node.tag} are not supported.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*key, at), depth + 1) for at, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            line = name.start_mark.line + 1
            if name.tag.endswith(":merge"):
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise InputError(f"{self.name}:{line}: << must be followed by a mapping.")
                    inherited = self._convert(parent, key, depth + 1) | inherited
            elif not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{self.name}:{line}: a key must be a word. Put quotes around text with braces.")
            elif name.value in own:
                raise InputError(f'{self.name}:{line}: "{name.value}" appears twice. Keep one.')
            else:
                self.lines[(*key, name.value)] = line
                own[name.value] = self._convert(value, (*key, name.value), depth + 1)
        return inherited | own

    def _too_large(self) -> InputError:
        return InputError(
            f"{self.name}: with aliases expanded, it passes the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels."
        )


def _syntax_problem(name: str, error: yaml.MarkedYAMLError) -> str:
    where = f"{name}:{error.problem_mark.line + 1 if error.problem_mark else 1}: not valid YAML"
    if "expected <block end>, but found '<block" in str(error.problem):
        return f"{where}: this line, or a key just above it, is indented unlike its neighbours."
    return (
        f"{where}: {error.problem}.\n"
        "Indent with spaces, and put 'single quotes' around text that has one of : ? , # { [ or starts with a symbol."
    )
