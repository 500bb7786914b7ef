"""Writes indented C++, and the parts that every kernel has."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from miniflow.backends.cuda.teams import MAX_TEAM
from miniflow.backends.cuda.values import TYPES
from miniflow.jit.tree import Buffer, Expr

RESTRICT = " __restrict__"
Declarations = tuple[tuple[str, str], ...]  # names, with their types


def name_of(parameter: Expr | Buffer) -> str:
    return parameter.name if isinstance(parameter, Buffer) else parameter.value


def declarations(parameters: Iterable[Expr | Buffer], written: Collection[Expr | Buffer]) -> Declarations:
    def type_of(parameter: Expr | Buffer) -> str:
        type = TYPES[parameter.dtype]
        if isinstance(parameter, Expr):
            return type
        # With __restrict__, the accesses to a written buffer could move across barriers.
        return f"{type}*" if parameter in written else f"const {type}*{RESTRICT}"

    return tuple((name_of(parameter), type_of(parameter)) for parameter in parameters)


def listed(parameters: Declarations) -> str:
    return "".join(f", {type} {name}" for name, type in parameters)


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"

    def line(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def paste(self, code: str) -> None:
        for line in code.splitlines():
            self.line(line)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def kernel(self, parameters: Declarations, shared: int) -> Iterator[None]:
        """`shared` is the bytes of shared memory that it has under that name.

        The bounds ask for just one resident block, or the assembler would spill registers to fit another.
        """
        head = f'extern "C" __global__ void __launch_bounds__({MAX_TEAM},1)'
        with self.braces(f"{head} body(i64* status, i64 chunks{listed(parameters)})"):
            if shared:
                self.line(f"__shared__ __align__(16) char shared[{shared}];")
            yield

    def leave_on_failure(self, team: str, can_fail: bool) -> None:
        """The status may change while a kernel that can fail is starting, and a team must act as one."""
        self.line(f"if (anyone({team}, *status)) return;" if can_fail else "if (*status) return;")
