"""The decorators that mark Python functions as `jit` code."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from miniflow.core.errors import CompileError
from miniflow.core.registry import registry

F = TypeVar("F", bound=Callable[..., Any])

# Set while a `jit` kernel declares its work: what calling a body does.
launcher: ContextVar[Callable[..., None]] = ContextVar("launcher")
_defined: dict[tuple[str, str], object] = {}  # the code of each function, by module and name


class Function:
    """A Python function whose source is translated. Calls from other `jit` code are inlined."""

    def __init__(self, function: Callable[..., Any], kind: str) -> None:
        function = function.function if isinstance(function, Function) else function
        functools.update_wrapper(self, function)
        self.function: Callable[..., Any] = function
        self.name = function.__name__
        self.kind = kind  # "helper", "element", "row", "block" or "sequence"
        self.file, self.first_line = function.__code__.co_filename, function.__code__.co_firstlineno
        # The text is taken now: by the first run, the file may have been edited.
        linecache.checkcache(self.file)
        self._lines = linecache.getlines(self.file, function.__globals__)
        name, code = (function.__module__, function.__qualname__), function.__code__
        if _defined.setdefault(name, code) is not code and "<locals>" not in name[1]:
            _defined[name] = code
            registry.version += 1  # defined again, as in a notebook: plans may hold the old code

    @property
    def where(self) -> str:
        return f"{self.file}:{self.first_line}, in {self.name}"

    @functools.cached_property
    def definition(self) -> ast.FunctionDef:
        source = "".join(inspect.getblock(self._lines[self.first_line - 1 :]))
        if not source or self.name == "<lambda>":
            raise CompileError(
                f"jit needs the source of {self.name}: define it with `def` in a file or notebook"
            )
        # An indented function is parsed under an `if`. Dedenting it fails if a comment is indented less.
        indented = source[0].isspace()
        first = ast.parse(f"if True:\n{source}" if indented else source).body[0]
        definition = first.body[0] if isinstance(first, ast.If) else first
        return cast(ast.FunctionDef, ast.increment_lineno(definition, self.first_line - 1 - indented))

    @functools.cached_property
    def mentions(self) -> dict[ast.stmt, list[ast.Name]]:
        """The names that each statement reads or assigns, nested statements included."""
        found: dict[ast.stmt, list[ast.Name]] = {}

        def names_in(node: ast.AST) -> list[ast.Name]:
            if isinstance(node, ast.Name):
                return [node]
            names = [name for child in ast.iter_child_nodes(node) for name in names_in(child)]
            return found.setdefault(node, names) if isinstance(node, ast.stmt) else names

        names_in(self.definition)
        return found

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def lookup(self, name: str) -> Any:
        """What a name from outside the function means now. Raises KeyError if nothing."""
        cells = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))
        if name in cells:
            return cells[name].cell_contents
        return self.function.__globals__[name] if name in self.function.__globals__ else vars(builtins)[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        launch = launcher.get(None)
        if launch is None or self.kind == "helper":
            where = "other jit code" if self.kind == "helper" else "a kernel registered with @jit.kernel"
            raise CompileError(f"{self.name} is jit code, so it can be called only from {where}")
        launch(self, *args, **kwargs)


def helper(function: F) -> F:
    """A function for other `jit` code to call."""
    return cast(F, Function(function, "helper"))


def per_element(function: Callable[..., Any]) -> Function:
    """A body from numbers to one or more numbers. Launch it as `body(x, y, out=z)`.

    Inputs broadcast as in NumPy, and an output that is smaller than the rest receives their sum.
    """
    return Function(function, "element")


def per_row(function: Callable[..., None]) -> Function:
    """A body that sees one row."""
    return Function(function, "row")


def per_block(function: Callable[..., None]) -> Function:
    """A body that sees some consecutive rows, whatever sequences they are in: the place for `dot`."""
    return Function(function, "block")


def per_sequence(function: Callable[..., None]) -> Function:
    """A body that sees one sequence of the last LoD level."""
    return Function(function, "sequence")
