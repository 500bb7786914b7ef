"""CUDA C++ for a routine. Every thread of a team runs the uniform code, and they share out `lanes` loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np

from miniflow.backends.cuda.product import stage_bytes, tilings
from miniflow.backends.cuda.schedule import TeamRoutine
from miniflow.backends.cuda.teams import WARP, teams_in_block
from miniflow.backends.cuda.usage import (
    Access,
    accesses,
    assigned,
    can_fail,
    origins,
    padded,
    subteam,
    writes_of,
)
from miniflow.backends.cuda.values import REDUCERS, TYPES, text
from miniflow.backends.cuda.writer import Declarations, Writer, declarations
from miniflow.jit import printer, tree
from miniflow.jit.tree import Buffer, Expr, walk

MAX_UNROLL = 4  # vectors of a thread in a loop of constant length

Touches = set[tuple[Buffer, bool]]  # buffers, and whether they are written


@dataclass(frozen=True)
class Code:
    """A routine's statements. They need `status`, `chunk`, `chunks`, `shared`, and the team's `place`."""

    parameters: Declarations
    body: str
    team: str
    shared: int  # bytes
    multiplies: bool


@dataclass(eq=False, kw_only=True)
class Merged(TeamRoutine):
    """A kernel that only hands its blocks to its `parts`."""

    source: str


_codes: WeakKeyDictionary[TeamRoutine, Code] = WeakKeyDictionary()


def code_of(routine: TeamRoutine) -> Code:
    if routine not in _codes:
        printer.verify(routine)
        _codes[routine] = Emitter(routine).code()
    return _codes[routine]


def source(routine: TeamRoutine) -> str:
    """The kernel `body`. It needs the prelude."""
    if isinstance(routine, Merged):
        return routine.source
    code, out = code_of(routine), Writer()
    with out.kernel(code.parameters, code.shared):
        out.line("const int place = threadIdx.y;")
        out.line("const i64 chunk = (i64)blockIdx.x * blockDim.y + place;")
        out.line("if (chunk >= chunks) return;")
        out.leave_on_failure(code.team, can_fail(routine.block))
        out.paste(code.body)
    return str(out)


class Emitter(Writer):
    def __init__(self, routine: TeamRoutine) -> None:
        super().__init__()
        self.routine, self.team = routine, routine.team.constant
        self.tilings = tilings(routine.block, self.team)
        self.writes = writes_of(routine.block)
        self.shared = 0  # bytes so far
        self.unordered: Touches = set()  # the accesses since the team's last barrier
        self.loop: tree.Lanes | None = None  # the one being emitted
        self.vectors: frozenset[str] | None = None  # its variables, if each is an array of V iterations

    def text(self, expr: Expr) -> str:
        return text(expr, self.vectors)

    def code(self) -> Code:
        routine, block = self.routine, self.routine.block
        team = str(self.team or routine.team.value)
        self.line(f"const int V = {routine.vector}, team = {team}, lane = threadIdx.x & (team - 1);")
        if self.tilings:
            self.line(f"char* stage = {self.take_shared(stage_bytes(self.tilings))};")
        for local in routine.locals:
            self.declare_local(local)
        self.declare(var for var in assigned(block).values() if not var.varying)
        self.declare({s.var: 0 for s in walk(block) if isinstance(s, tree.Reduce)}, "_part")
        self.block(block)
        written = {buffer for buffer, writes in tree.accesses(block) if writes}
        written |= {home for home in routine.homes.values() if isinstance(home, Buffer)}
        return Code(
            declarations(routine.parameters, written), str(self), team, self.shared, bool(self.tilings)
        )

    def take_shared(self, size: int) -> str:
        """The address of so many more bytes of shared memory."""
        start, self.shared = self.shared, self.shared + size + -size % 16
        return f"(shared + {start})"

    def declare(self, variables: Iterable[Expr], shape: str = "") -> None:
        for dtype, alike in groupby(sorted(variables, key=lambda var: var.dtype), lambda var: var.dtype):
            self.line(f"{TYPES[dtype]} {', '.join(f'{var.value}{shape}{{}}' for var in alike)};")

    def vectors_each(self, count: int) -> int:
        """How many vectors of `count` elements fall to each thread."""
        return -(-count // (self.team * self.routine.vector))

    def declare_local(self, local: Buffer) -> None:
        type, name, home = TYPES[local.dtype], local.name, self.routine.homes[local]
        if isinstance(home, Buffer):
            self.line(f"{type}* {name} = {home.name} + chunk * {padded(local)};")
        elif home == "shared":
            size = teams_in_block(self.team) * padded(local) * np.dtype(local.dtype).itemsize
            self.line(f"{type}* {name} = ({type}*){self.take_shared(size)} + place * {padded(local)};")
        else:
            count = "1" if home == "copy" else f"{self.vectors_each(local.size or 0)} * V"
            self.line(f"{type} {name}[{count}]{{}};")

    def in_registers(self, buffer: Buffer) -> bool:
        return self.routine.homes.get(buffer) in ("copy", "spread")

    def touches(self, block: tree.Block) -> Touches:
        return {(buffer, writes) for buffer, writes in tree.accesses(block) if not self.in_registers(buffer)}

    def order(self, statement: tree.Statement) -> None:
        """Put a barrier before a statement that could meet another lane's earlier access."""
        touches = self.touches([statement])
        if any(
            (b, True) in self.unordered or (writes and (b, False) in self.unordered) for b, writes in touches
        ):
            self.line("barrier(team);")
            self.unordered = set()
        self.unordered = self.unordered | touches

    def block(self, statements: tree.Block, singly: bool = False) -> None:
        """`singly` is set inside EACH, where statements see a single iteration."""
        for each, run in groupby(statements, lambda s: not singly and self.needs_each(s)):
            if each:
                with self.braces("EACH"):
                    self.block(list(run), True)
            else:
                for statement in run:
                    self.statement(statement, singly)

    def needs_each(self, statement: tree.Statement) -> bool:
        """Whether a statement must be repeated for each of a thread's V iterations."""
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
        return isinstance(statement, tree.Require | tree.Reduce)

    def statement(self, statement: tree.Statement, singly: bool) -> None:
        if not self.loop and isinstance(statement, Access | tree.Lanes | tree.Dot):
            self.order(statement)
        match statement:
            case tree.Assign(var, value):
                self.line(f"{self.text(var)} = {self.text(value)};")
            case tree.Load() | tree.Store():
                self.access(statement, singly)
            case tree.Lanes():
                self.lanes(statement)
            case tree.Reduce(var, op, value):
                part = f"{var.value}_part"
                self.line(f"{part} = {REDUCERS[op]}<{TYPES[var.dtype]}>({part}, {self.text(value)});")
            case tree.Dot():
                self.dot(statement)
            case tree.For(parallel=True) if threads := self.subteam(statement):
                self.parallel_loop(statement, threads)
            case tree.Require(condition, _, values, code) if code:
                leave = f"failed = true; goto after_{self.loop.var.value};" if self.loop else "return;"
                report = ", ".join(map(self.text, (code, *values)))
                self.line(f"if (!{self.text(condition)}) {{ fail(status, {report}); {leave} }}")
            case tree.If() | tree.For() | tree.While():  # a Prefetch is of no use here
                self.control(statement, singly)

    def dot(self, dot: tree.Dot) -> None:
        tiling, type = self.tilings[id(dot)], TYPES[dot.out.buffer.dtype]
        sizes = tiling.rows, tiling.columns, tiling.depth, tiling.tall, tiling.wide, tiling.parts
        form = ", ".join(map(str, (type, *sizes, tiling.single, dot.a.transposed, dot.b.transposed))).lower()
        tiles = (
            f"{t.buffer.name}, {self.text(t.index)}, {self.text(t.stride)}" for t in (dot.a, dot.b, dot.out)
        )
        rest = map(self.text, tree.expressions_in(dot)[-4:])
        self.line(f"dot<{form}>(lane, ({type}*)stage, {', '.join([*tiles, *rest])});")

    def rolled(self, head: str) -> str:
        """Beside products, unrolling a loop would cost registers, and seconds of compilation."""
        return f"ROLLED {head}" if self.tilings else head

    def subteam(self, loop: tree.For) -> int | None:
        """The threads for each iteration of a parallel loop, or None if the team cannot split.

        Only a team larger than a warp splits, and only if the loop has no locals in its registers.
        """
        if self.loop or (self.team or 0) <= WARP:
            return None
        in_registers = any(self.in_registers(buffer) for buffer, _ in tree.accesses(loop.body))
        return None if in_registers else subteam(loop, self.writes)

    def parallel_loop(self, loop: tree.For, threads: int) -> None:
        """The team splits into teams of so many threads, which share out the iterations."""
        self.order(loop)
        after, whole, var = self.unordered, self.team, loop.var.value
        self.unordered, self.team = set(), threads
        start, step = f"{self.text(loop.start)} + lane / {threads}", whole // threads
        with self.braces(
            self.rolled(f"for ({var} = {start}; {var} < {self.text(loop.stop)}; {var} += {step})")
        ):
            self.line(f"const int team = {threads}, lane = threadIdx.x % team;")
            self.block(loop.body)
        self.unordered, self.team = after, whole

    def access(self, access: Access, singly: bool) -> None:
        name, type = access.buffer.name, TYPES[access.buffer.dtype]
        home = self.routine.homes.get(access.buffer)
        if self.vectors is not None and access.index.varying and not singly:
            first = self.text(access.index.args[0])
            if isinstance(access, tree.Load):
                self.line(f"load({access.var.value}, {name}, {first}, lo, hi);")
            else:
                fill = f"Pack<{type}, V> pack{{}}; EACH pack.at[k] = {self.text(access.value)};"
                self.line(f"{{ {fill} store({name}, {first}, pack, lo, hi); }}")
            return
        index = "0" if home == "copy" else self.text(access.index)
        if home == "spread":
            index = "nth" if self.vectors is None else "nth * V + k"
        if isinstance(access, tree.Load):
            self.line(f"{self.text(access.var)} = {name}[{index}];")
        else:
            one_lane = "" if self.loop or home == "copy" else "if (!lane) "
            self.line(f"{one_lane}{name}[{index}] = {self.text(access.value)};")

    def control(self, statement: tree.If | tree.For | tree.While, singly: bool) -> None:
        before = self.unordered
        after = before | self.touches([statement])
        if isinstance(statement, tree.If):
            heads = f"if ({self.text(statement.condition)})", "else"
            for head, block in zip(heads, (statement.then, statement.otherwise), strict=True):
                if block or head != "else":
                    self.unordered = before
                    with self.braces(head):
                        self.block(block, singly)
        elif isinstance(statement, tree.For):
            self.unordered = after  # an iteration follows the one before it
            var, step = statement.var.value, statement.step
            start, stop = self.text(statement.start), self.text(statement.stop)
            head = f"for ({var} = {start}; {var} {'<' if step > 0 else '>'} {stop}; {var} += {step})"
            fixed = self.loop and (statement.stop - statement.start).op == "const"
            with self.braces(head if fixed else self.rolled(head)):
                self.block(statement.body, singly)
        else:
            self.unordered = after
            with self.braces("while (true)"):
                self.block(statement.head, singly)
                self.line(f"if (!{self.text(statement.condition)}) break;")
                self.block(statement.body, singly)
        self.unordered = after

    def lanes(self, loop: tree.Lanes) -> None:
        own = [var for var in assigned(loop.body).values() if var.varying]
        for var, op in loop.reductions.items():
            self.line(f"{var.value}_part = {self.text(tree.identity(op, var.dtype))};")
        if fails := can_fail(loop.body):
            self.line("{ bool failed = false;")
        with self.each_vector(loop):
            self.loop = loop
            in_vectors = self.routine.vector > 1 and not loop.serial
            self.vectors = frozenset(var.value for var in own) if in_vectors else None
            self.declare(own, "" if self.vectors is None else "[V]")
            self.block(loop.body)
            self.loop = self.vectors = None
        if fails:
            self.line(f"after_{loop.var.value}: if (anyone(team, failed)) return; }}")
        for var, op in loop.reductions.items():
            reducer = f"{REDUCERS[op]}<{TYPES[var.dtype]}>"
            combined = f"combined<{TYPES[var.dtype]}, {reducer}>(team, {var.value}_part)"
            self.line(f"{var.value} = {reducer}({var.value}, {combined});")

    @contextmanager
    def each_vector(self, loop: tree.Lanes) -> Iterator[None]:
        """The loop over one thread's vectors. It sets the loop's variable, `lo` and `hi`."""
        var, vector = loop.var.value, self.routine.vector
        start, stop = self.text(loop.start), self.text(loop.stop)
        if loop.serial:
            with self.braces(f"if (!lane) for ({var} = {start}; {var} < {stop}; ++{var})"):
                yield
            return
        count = (loop.stop - loop.start).constant
        spread = [
            a.buffer.size or 0 for a in accesses(loop.body) if self.routine.homes.get(a.buffer) == "spread"
        ]
        low, high = "0", "V" if count is not None and not count % vector else f"least<i64>({stop} - {var}, V)"
        limits = "const int lo = {}, hi = {};" if vector > 1 else ""
        if spread or (self.team and count is not None and self.vectors_each(count) <= MAX_UNROLL):
            self.line("#pragma unroll")
            each = self.vectors_each(min(spread) if count is None else count)
            with self.braces(f"for (int nth = 0; nth < {each}; ++nth)"):
                self.line(f"{var} = {start} + (nth * team + lane) * V;")
                if count != each * self.team * vector:
                    self.line(f"if ({var} >= {stop}) continue;")
                self.line(limits.format(low, high))
                yield
            return
        first = start
        if vector > 1 and (origin := next(iter(origins(loop).values()), None)):
            # Begin a little early, so that vectors are aligned wherever the row or sequence starts.
            first = f"{start} - ({self.text(origin + loop.start)} & (V - 1))"
            low, high = f"most<i64>({start} - {var}, 0)", f"least<i64>({stop} - {var}, V)"
        head = self.rolled(f"for ({var} = {first} + lane * V; {var} < {stop}; {var} += team * V)")
        with self.braces(f"if ({start} < {stop}) {head}"):
            self.line(limits.format(low, high))
            yield
