"""CUDA C++ for a kernel. Every thread of a team runs the uniform code, and they share out `lanes` loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

from miniflow.jit import tree
from miniflow.jit.cuda.layout import FAN, MAX_TEAM, teams_in_block
from miniflow.jit.cuda.lowering import TeamKernel
from miniflow.jit.cuda.usage import Access, accesses, assigned, origins, padded
from miniflow.jit.cuda.values import REDUCERS, TYPES, text
from miniflow.jit.tree import Buffer, Expr, walk

MAX_UNROLL = 4  # turns of a thread in a loop of constant length

Touches = set[tuple[Buffer, bool]]  # buffers, and whether they are written


def source(kernel: TeamKernel) -> str:
    """The functions `body` and, if there is one, `finish`. They need the prelude."""
    blocks = {"body": kernel.body, "finish": kernel.finish}
    return "\n".join(Emitter(kernel).function(name, block) for name, block in blocks.items() if block)


def can_fail(block: tree.Block) -> bool:
    return any(isinstance(statement, tree.Require) for statement in walk(block))


class Emitter:
    def __init__(self, kernel: TeamKernel) -> None:
        self.kernel, self.team = kernel, kernel.team.constant
        self.lines: list[str] = []
        self.depth = 0
        self.unordered: Touches = set()  # since the team's last barrier
        self.loop: tree.Lanes | None = None  # the one being emitted
        self.vectors: frozenset[str] | None = None  # its arrays, if threads take several turns at once

    def line(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def text(self, expr: Expr) -> str:
        return text(expr, self.vectors)

    def function(self, name: str, block: tree.Block) -> str:
        written = {access.buffer for access in accesses(block) if isinstance(access, tree.Store)}
        parameters = ["i64* status", "i64 chunks", "i64 stride"]
        for parameter in self.kernel.parameters:
            type = TYPES[parameter.dtype]
            if isinstance(parameter, Expr):
                parameters.append(f"{type} {parameter.value}")
            elif parameter in written:  # with __restrict__, its accesses could move across barriers
                parameters.append(f"{type}* {parameter.name}")
            else:
                parameters.append(f"const {type}* __restrict__ {parameter.name}")
        with self.braces(
            f'extern "C" __global__ void __launch_bounds__({MAX_TEAM}) {name}({", ".join(parameters)})'
        ):
            self.line(
                f"const int V = {self.kernel.vector}, team = {self.team or 'blockDim.x'}, lane = threadIdx.x;"
            )
            self.line("const i64 chunk = (i64)blockIdx.x * blockDim.y + threadIdx.y;")
            if name == "body":
                self.line("if (chunk >= chunks) return;")
                for local in self.kernel.locals:
                    self.declare_local(local)
            else:
                self.line(f"if (chunk / {FAN} * {FAN} * stride >= chunks) return;")
            # The status may change while a kernel that can fail is starting, and a team must act as one.
            self.line("if (anyone(team, *status)) return;" if can_fail(block) else "if (*status) return;")
            partials = {r.partial for s in walk(block) if isinstance(s, tree.Lanes) for r in s.reductions}
            self.declare(var for var in assigned(block).values() if not var.varying or var in partials)
            self.block(block)
        return "\n".join(self.lines) + "\n"

    def declare(self, variables: Iterable[Expr], shape: str = "") -> None:
        for dtype, alike in groupby(sorted(variables, key=lambda var: var.dtype), lambda var: var.dtype):
            self.line(f"{TYPES[dtype]} {', '.join(f'{var.value}{shape}{{}}' for var in alike)};")

    def turns(self, count: int) -> int:
        """How many vectors of `count` elements fall to each thread."""
        return -(-count // (self.team * self.kernel.vector))

    def declare_local(self, local: Buffer) -> None:
        type, name, home = TYPES[local.dtype], local.name, self.kernel.homes[local]
        if isinstance(home, Buffer):
            self.line(f"{type}* {name} = ({type}*){home.name} + chunk * {padded(local)};")
        elif home == "shared":
            self.line(
                f"__shared__ __align__(16) {type} all_{name}[{teams_in_block(self.team) * padded(local)}];"
            )
            self.line(f"{type}* {name} = all_{name} + threadIdx.y * {padded(local)};")
        else:
            self.line(f"{type} {name}[{1 if home == 'copy' else f'{self.turns(local.size or 0)} * V'}]{{}};")

    def in_registers(self, buffer: Buffer) -> bool:
        return self.kernel.homes.get(buffer) in ("copy", "spread")

    def touches(self, block: tree.Block) -> Touches:
        return {
            (a.buffer, isinstance(a, tree.Store)) for a in accesses(block) if not self.in_registers(a.buffer)
        }

    def order(self, statement: tree.Statement) -> None:
        """Put a barrier before a statement that could meet another lane's earlier access."""
        touches = self.touches([statement])
        if any(
            (b, True) in self.unordered or (writes and (b, False) in self.unordered) for b, writes in touches
        ):
            self.line("barrier(team);")
            self.unordered = set()
        self.unordered = self.unordered | touches

    def block(self, statements: tree.Block, by_turn: bool = False) -> None:
        """`by_turn` is set inside EACH, where statements see a single turn."""
        for each, run in groupby(statements, lambda s: not by_turn and self.needs_each(s)):
            if each:
                with self.braces("EACH"):
                    self.block(list(run), True)
            else:
                for statement in run:
                    self.statement(statement, by_turn)

    def needs_each(self, statement: tree.Statement) -> bool:
        if self.vectors is None:
            return False
        match statement:
            case tree.Load() | tree.Store():
                return statement.index.varying and (
                    statement.index.op != "ramp" or self.in_registers(statement.buffer)
                )
            case tree.Assign(var):
                return var.varying
            case tree.If(condition):
                return condition.varying
        return isinstance(statement, tree.Require)

    def statement(self, statement: tree.Statement, by_turn: bool) -> None:
        if not self.loop and isinstance(statement, Access | tree.Lanes):
            self.order(statement)
        match statement:
            case tree.Assign(var, value):
                self.line(f"{self.text(var)} = {self.text(value)};")
            case tree.Load() | tree.Store():
                self.access(statement, by_turn)
            case tree.Lanes():
                self.lanes(statement)
            case tree.Require(condition, report):
                leave = f"failed = true; goto after_{self.loop.var.value};" if self.loop else "return;"
                values = ", ".join(map(self.text, report))
                self.line(f"if (!{self.text(condition)}) {{ fail(status, {values}); {leave} }}")
            case tree.If() | tree.For() | tree.While():  # a Prefetch is of no use here
                self.control(statement, by_turn)

    def access(self, access: Access, by_turn: bool) -> None:
        name, type, home = (
            access.buffer.name,
            TYPES[access.buffer.dtype],
            self.kernel.homes.get(access.buffer),
        )
        if self.vectors is not None and access.index.varying and not by_turn:
            first = self.text(access.index.args[0])
            if isinstance(access, tree.Load):
                self.line(f"load({access.var.value}, {name}, {first}, lo, hi);")
            else:
                fill = f"Pack<{type}, V> pack{{}}; EACH pack.at[k] = {self.text(access.value)};"
                self.line(f"{{ {fill} store({name}, {first}, pack, lo, hi); }}")
            return
        index = "0" if home == "copy" else self.text(access.index)
        if home == "spread":
            index = "turn" if self.vectors is None else "turn * V + k"
        if isinstance(access, tree.Load):
            self.line(f"{self.text(access.var)} = {name}[{index}];")
        else:
            one_lane = "" if self.loop or home == "copy" else "if (!lane) "
            self.line(f"{one_lane}{name}[{index}] = {self.text(access.value)};")

    def control(self, statement: tree.If | tree.For | tree.While, by_turn: bool) -> None:
        before = self.unordered
        after = before | self.touches([statement])
        if isinstance(statement, tree.If):
            heads = f"if ({self.text(statement.condition)})", "else"
            for head, block in zip(heads, (statement.then, statement.otherwise), strict=True):
                if block or head != "else":
                    self.unordered = before
                    with self.braces(head):
                        self.block(block, by_turn)
        elif isinstance(statement, tree.For):
            self.unordered = after  # a turn follows the one before it
            var, step = statement.var.value, statement.step
            start, stop = self.text(statement.start), self.text(statement.stop)
            with self.braces(
                f"for ({var} = {start}; {var} {'<' if step > 0 else '>'} {stop}; {var} += {step})"
            ):
                self.block(statement.body, by_turn)
        else:
            self.unordered = after
            with self.braces("while (true)"):
                self.block(statement.head, by_turn)
                self.line(f"if (!{self.text(statement.condition)}) break;")
                self.block(statement.body, by_turn)
        self.unordered = after

    def lanes(self, loop: tree.Lanes) -> None:
        partials = {reduction.partial for reduction in loop.reductions}
        own = [var for var in assigned(loop.body).values() if var.varying and var not in partials]
        for reduction in loop.reductions:
            identity = tree.identity(reduction.op, reduction.partial.dtype)
            self.line(f"{reduction.partial.value} = {self.text(identity)};")
        if fails := can_fail(loop.body):
            self.line("{ bool failed = false;")
        with self.each_turn(loop):
            self.loop = loop
            self.vectors = frozenset(var.value for var in own) if self.kernel.vector > 1 else None
            self.declare(own, "" if self.vectors is None else "[V]")
            self.block(loop.body)
            self.loop = self.vectors = None
        if fails:
            self.line(f"after_{loop.var.value}: if (anyone(team, failed)) return; }}")
        for reduction in loop.reductions:
            type = TYPES[reduction.partial.dtype]
            combined = f"combined<{type}, {REDUCERS[reduction.op]}<{type}>>"
            self.line(f"{reduction.result.value} = {combined}(team, {reduction.partial.value});")

    @contextmanager
    def each_turn(self, loop: tree.Lanes) -> Iterator[None]:
        """The loop over one thread's vectors. It sets the loop's variable, `lo` and `hi`."""
        var, start, stop, vector = (
            loop.var.value,
            self.text(loop.start),
            self.text(loop.stop),
            self.kernel.vector,
        )
        count = (loop.stop - loop.start).constant
        spread = [
            a.buffer.size or 0 for a in accesses(loop.body) if self.kernel.homes.get(a.buffer) == "spread"
        ]
        low, high = "0", "V" if count is not None and not count % vector else f"least<i64>({stop} - {var}, V)"
        limits = "const int lo = {}, hi = {};" if vector > 1 else ""
        if spread or (self.team and count is not None and self.turns(count) <= MAX_UNROLL):
            self.line("#pragma unroll")
            turns = self.turns(min(spread) if count is None else count)
            with self.braces(f"for (int turn = 0; turn < {turns}; ++turn)"):
                self.line(f"{var} = {start} + (turn * team + lane) * V;")
                if count != turns * self.team * vector:
                    self.line(f"if ({var} >= {stop}) continue;")
                self.line(limits.format(low, high))
                yield
            return
        first = start
        if vector > 1 and (origin := next(iter(origins(loop).values()), None)):
            # Begin a little early, so that vectors are aligned wherever the row or sequence starts.
            first = f"{start} - ({self.text(origin + loop.start)} & (V - 1))"
            low, high = f"most<i64>({start} - {var}, 0)", f"least<i64>({stop} - {var}, V)"
        with self.braces(
            f"if ({start} < {stop}) for ({var} = {first} + lane * V; {var} < {stop}; {var} += team * V)"
        ):
            self.line(limits.format(low, high))
            yield
