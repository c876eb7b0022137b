"""A user's own metric, named as file.py:function."""

import copy
import inspect
import sys
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tunegate.errors import InputError, brief
from tunegate.gate.metrics import BUILT_IN, Metric, Turn
from tunegate.store.files import digest
from tunegate.wording import excerpt

_CONTRACT = "A scorer takes (answer, expected) or (answer, expected, messages), and returns a number."


def scorer_file(name: str, root: Path) -> Path | None:
    return root / Path(name.rpartition(":")[0]).expanduser() if ":" in name else None


def load_metric(name: str, root: Path) -> Metric:
    path = scorer_file(name, root)
    if path is None:
        return BUILT_IN[name]
    function = getattr(_run(path), name.rpartition(":")[2], None)
    if not callable(function):
        raise InputError(f"{name}: {path} has no such function.")
    count = next((count for count in (3, 2) if _takes(function, count)), None)
    if count is None:
        raise InputError(f"{name} takes other arguments.\n{_CONTRACT}")

    def score(turn: Turn) -> float:
        arguments = (turn.text, turn.expected, copy.deepcopy(turn.chat["messages"][:-1]))
        try:
            value = function(*arguments[:count])
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {brief(error)}"
            raise InputError(f'{name} failed on the answer "{excerpt(turn.text)}" with {problem}') from error
        if not isinstance(value, Real | np.bool_):
            raise InputError(f"{name} returned {excerpt(repr(value))}.\n{_CONTRACT}")
        return float(value)

    return score


def _run(path: Path) -> ModuleType:
    """Compiled afresh: Python's bytecode cache misses an edit made within a second."""
    module = ModuleType(f"tunegate_scorer_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it finds its neighbours and they shadow no library
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load the scorer in {path}: {type(error).__name__}: {brief(error)}") from error
    return module


def _takes(function: Any, count: int) -> bool:
    """A third parameter that has a default is the scorer's own business, unless it asks for the messages."""
    try:
        given = inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    last = given.signature.parameters[list(given.arguments)[-1]]
    return count == 2 or last.default is last.empty or last.name == "messages"
