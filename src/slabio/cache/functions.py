"""What tells a memoized function from others, and from itself before an edit.

A node stores its function as one line: ``module:name``, some *marks*, and a digest of the raw
bytecode. Each mark is ``kind=digest``. The kind ``version`` is for the caller's ``version=``, which
then stands alone. Otherwise there is one mark for the instructions, whose kind names this Python,
and one for the syntax tree, which decides between different Pythons. Both cover the values that a
closure has captured. Neither changes with comments, the docstring or the place in the file. The
lines that slabio 0.3 stored have no marks.
"""

import ast
import dis
import functools
import inspect
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from slabio.cache.values import freeze

_CHANGE_A_LIST = {"LOAD_ATTR", "LOAD_METHOD", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}


class Function(NamedTuple):
    """The identity of a memoized function."""

    text: str
    """The line that a node stores."""
    bound: tuple[Any, ...] = ()
    """The objects that it carries: its instance, a partial's arguments, a closure's cells."""

    @classmethod
    def of(cls, function: Any, version: str | int | None) -> "Function":
        arguments: tuple[Any, ...] = ()
        while isinstance(
            function := inspect.unwrap(function, stop=inspect.ismethod), functools.partial
        ):
            function, arguments = function.func, function.args + arguments
        named = function if hasattr(function, "__qualname__") else type(function)
        # A script is __main__ when it runs, and has the name of its file when it is imported.
        file = getattr(sys.modules.get(named.__module__), "__file__", None)
        module = PurePath(file).stem if file else named.__module__
        name = named.__qualname__ + (str(_constants(arguments)) if arguments else "")
        label = ascii(f"{module}:{name}")[1:-1].replace(" ", "")
        code = getattr(function, "__code__", None)
        raw = code and (code.co_code, code.co_names, _constants(code.co_consts))
        marks: dict[str, Any] = {"version": str(version)}
        if version is None:
            own = code or getattr(inspect.unwrap(named.__call__), "__code__", None)
            marks = {kind: (mark, _captured(function)) for kind, mark in _marks(own).items()}
        words = [f"{kind}={_digest(mark)}" for kind, mark in marks.items()]
        instance = getattr(function, "__self__", None) if named is function else function
        bound = (instance, *arguments, *(getattr(function, "__closure__", None) or ()))
        return cls(" ".join([label, *words, _digest(raw or module)]), bound)

    def succeeding(self, stored: str, has_entries: bool) -> str:
        """Return the line for a node that has the line `stored`, or raise `ValueError`."""
        (label, marks, raw), (old_label, old_marks, old_raw) = _parts(self.text), _parts(stored)
        shared = [kind for kind in marks if kind in old_marks]
        is_same = marks[shared[0]] == old_marks[shared[0]] if shared else raw == old_raw
        name = label.partition(":")[2]
        is_in_place = label == old_label and "<lambda>" not in name
        if name != old_label.partition(":")[2] or not (is_same or is_in_place):
            raise ValueError(
                f"is for the results of {old_label}, and {label} is another function; give it a "
                "node of its own, or clear() this one. If it is the same under a new name, copy "
                "the entries to a new node with new.update(list(old))"
            )
        if shared and is_same:
            return stored
        if not has_entries or not old_marks or "version" in marks.keys() - old_marks.keys():
            return self.text
        if "version" in old_marks:
            cause, remedy = "with another version=", "pass the version that they were stored with"
        else:
            cause, remedy = (
                "from before its code changed, or a value that it captures",
                "say so with memoize(version=1)",
            )
        raise ValueError(
            f"has results of {label} {cause}; if they are out of date, clear() the node or "
            f"use another, and if they still hold, {remedy}"
        )


def _parts(text: str) -> tuple[str, dict[str, str], str]:
    label, *marks, raw = text.split()
    return label, dict(mark.partition("=")[::2] for mark in marks), raw


def _digest(item: object) -> str:
    return xxh3_64_hexdigest(ascii(item).encode())


def _constants(items: Sequence[Any]) -> list[Any]:
    """Return the items whose text is the same in every process."""
    return [item for item in items if isinstance(item, int | float | complex | str | bytes)]


def _captured(function: Any) -> list[Any]:
    """Return the numbers, strings, lists and arrays that a closure reads from its enclosing scope.

    A name that it sets and a list that it may change are left out: they keep count of its calls.
    """
    found: list[Any] = []
    for place, cell in enumerate(getattr(function, "__closure__", None) or ()):
        uses = _uses(function.__code__, function.__code__.co_freevars[place])
        # The cell may be empty, or hold what is no array, such as a list that contains itself.
        with suppress(TypeError, ValueError, RecursionError):
            is_log = isinstance(cell.cell_contents, list) and uses & _CHANGE_A_LIST
            if not (is_log or "STORE_DEREF" in uses) and _is_in_memory(cell.cell_contents):
                *form, data = freeze(cell.cell_contents)
                found.append((*form, xxh3_64_hexdigest(data)))
    return found


def _is_in_memory(item: Any) -> bool:
    """Tell a plain value from a memory map or a list of lazy arrays, which `freeze` would read."""
    if isinstance(item, list | tuple):
        return all(map(_is_in_memory, item))
    return np.isscalar(item) or type(item) in (np.ndarray, np.matrix) or hasattr(item, "tocsr")


def _uses(code: CodeType, name: str) -> set[str]:
    """Return the instructions for all expressions that start with the captured variable `name`."""
    ops = [(op, op.positions and op.positions[::2]) for op in dis.get_instructions(code)]
    starts = {start for op, start in ops if op.opname.endswith("_DEREF") and op.argval == name}
    inner = [c for c in code.co_consts if isinstance(c, CodeType) and name in c.co_freevars]
    return {op.opname for op, start in ops if start in starts}.union(
        *(_uses(c, name) for c in inner)
    )


def _marks(code: CodeType | None) -> dict[str, Any]:
    """Return what a function does, by the kind of mark, the most trusted first."""
    marks = {sys.implementation.cache_tag: _operand(code)}
    with suppress(OSError, TypeError, SyntaxError):  # It has no source, or is part of a statement.
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]  # type: ignore[arg-type]
        if isinstance(tree, ast.FunctionDef):
            tree.decorator_list, tree.body = [], tree.body[ast.get_docstring(tree) is not None :]
        marks["source"] = _syntax(tree)
    return marks


def _operand(item: Any) -> Any:
    """Return an instruction's operand in a form whose text is the same in every process."""
    if isinstance(item, CodeType):
        # Python 3.11 leaves the names of a call's keywords out of argval.
        return [
            (
                op.opname,
                _operand(item.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval),
            )
            for op in dis.get_instructions(item)
        ]
    return sorted(map(ascii, item)) if isinstance(item, frozenset) else item


def _syntax(item: Any) -> Any:
    """Return a syntax tree as lists. Empty fields are left out, since each Python adds some."""
    if isinstance(item, ast.AST):
        fields = [(key, _syntax(value)) for key, value in ast.iter_fields(item)]
        return [type(item).__name__, *(field for field in fields if field[1] not in (None, []))]
    return list(map(_syntax, item)) if isinstance(item, list) else item
