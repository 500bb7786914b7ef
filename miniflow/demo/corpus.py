"""The demo's data: the documented functions of the running Python's standard library."""

import ast
import re
import sysconfig
import tokenize
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from miniflow.core.errors import InvalidError

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
FUNCTION = (ast.FunctionDef, ast.AsyncFunctionDef)
SENTENCE_END = re.compile(r"(?<=[.?!])\s|\n\s*\n")


@dataclass(frozen=True)
class Function:
    module: str
    name: str  # qualified by its class
    summary: str  # the first sentence of the docstring: the query
    code: str  # the source without the docstring

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def document(self) -> str:
        """The text that is searched."""
        return f"{self.name} {self.module} {self.code}"


def standard_library() -> list[Function]:
    """Every function whose summary has three words or more, one for each distinct summary."""
    root = Path(sysconfig.get_path("stdlib"))
    by_summary: dict[str, Function] = {}
    for path in source_files(root):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        with tokenize.open(path) as file:
            source = file.read()
        for function in documented_functions(module, source):
            if len(function.summary.split()) >= 3:
                by_summary.setdefault(function.summary, function)
    return list(by_summary.values())


def source_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py" and path.is_file():
            yield path
        elif path.is_dir() and path.name not in SKIPPED:
            yield from source_files(path)


def documented_functions(module: str, source: str) -> Iterator[Function]:
    lines = source.split("\n")

    def search(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[Function]:
        for node in scope.body:
            if isinstance(node, ast.ClassDef):
                yield from search(node, f"{prefix}{node.name}.")
            elif isinstance(node, FUNCTION) and (doc := ast.get_docstring(node)):
                signature = lines[node.lineno - 1 : node.body[0].lineno - 1]
                body = lines[node.body[0].end_lineno : node.end_lineno]
                summary = " ".join(SENTENCE_END.split(doc, maxsplit=1)[0].split())
                yield Function(module, prefix + node.name, summary, "\n".join(signature + body))

    return search(ast.parse(source), "")


def hold_out(functions: list[Function], count: int) -> tuple[list[int], list[int]]:
    """The indices to train on, and `count` to test on, from modules that training never sees."""
    modules = [function.module for function in functions]
    test = sorted(range(len(modules)), key=lambda i: zlib.crc32(modules[i].encode()))[:count]
    test_modules = {modules[i] for i in test}
    train = [i for i, module in enumerate(modules) if module not in test_modules]
    if not train:
        raise InvalidError(f"{len(functions)} documented functions are too few to keep {count} for the test")
    return train, test
