"""Independent tasks as one kernel. Each gets a range of thread blocks, which it cuts into its own teams.

The host computes where each range ends, and a block finds its task by bisection. Tasks with equal code share
one copy of it, and all of them use the same shared memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from miniflow.backends.cuda import emit
from miniflow.backends.cuda.schedule import routine_of
from miniflow.backends.cuda.teams import BLOCK, MAX_TEAM, WARP, any_holds
from miniflow.backends.cuda.writer import RESTRICT, Writer, declarations, listed, name_of
from miniflow.compiler.nodes import FirstFailure, Group, Source, Task
from miniflow.core.dims import ONE, Dim, as_dim
from miniflow.jit.tree import INT, Buffer, Expr, cast

MAX_PARAMETERS = 500  # of 8 bytes, within the 4 KiB that every driver lets a kernel take
LIGHT_SHARED = 8192  # bytes for a block, at which shared memory does not yet limit the resident threads


def is_heavy(task: Task) -> bool:
    """Whether its registers or shared memory would leave other tasks of its kernel fewer resident threads."""
    code = emit.code_of(routine_of(task))
    return code.multiplies or code.shared > LIGHT_SHARED


def merged(tasks: list[Task]) -> list[Task]:
    """As few tasks as the limit on parameters allows."""
    alike: dict[emit.Code, list[Task]] = {}
    for task in tasks:
        alike.setdefault(emit.code_of(routine_of(task)), []).append(task)
    kernels: list[list[Task]] = [[]]
    taken: set[Source] = set()
    for task in (task for each in alike.values() for task in each):
        taken |= (own := {task.chunks, *task.sources})
        if len(taken) + len(kernels[-1]) >= MAX_PARAMETERS and kernels[-1]:
            kernels.append([])
            taken = own
        kernels[-1].append(task)
    return [_Merger(members).task() if len(members) > 1 else members[0] for members in kernels]


def _end(start: int, has_work: int, chunks: int, team: int, room: int) -> int:
    """The block at which a task's range ends."""
    teams = room // team if team <= WARP else 1
    return start + (chunks + teams - 1) // teams if has_work else start


class _Merger(Writer):
    """Writes one kernel for several tasks. Those with equal code must be neighbours in the list."""

    def __init__(self, tasks: list[Task]) -> None:
        super().__init__()
        self.tasks, self.codes = tasks, {task: emit.code_of(routine_of(task)) for task in tasks}
        teams = [routine_of(task).team.constant or MAX_TEAM for task in tasks]
        self.threads = max(BLOCK if team <= WARP else team for team in teams)
        self.parameters: dict[Source, Expr | Buffer] = {}
        self.group = Group([])  # all launches, for failures to name their operations
        self.failures: list[tuple[int, str]] = []
        self.arguments: dict[Task, dict[str, str]] = {}  # by the name that the task's code gives them
        self.ends: dict[Task, str] = {}
        self.blocks = as_dim(0)
        for task in tasks:
            self.add(task)

    def parameter(self, source: Source, like: Expr | Buffer | None = None) -> str:
        """The name of the kernel's parameter for a source. Without `like`, it is an integer."""
        name, dtype = f"w{len(self.parameters)}", like.dtype if like else INT
        new = Buffer(name, dtype) if isinstance(like, Buffer) else Expr("var", (), dtype, value=name)
        return name_of(self.parameters.setdefault(source, new))

    def room(self, task: Task) -> int:
        """The threads of a block that small teams may fill. Their shared memory is sized for BLOCK."""
        return BLOCK if self.codes[task].shared else self.threads

    def add(self, task: Task) -> None:
        routine = routine_of(task)
        sources = dict(zip(routine.parameters, task.sources, strict=True))
        first = self.parameter(self.blocks) if self.ends else "0"
        self.arguments[task] = arguments = {"first": first, "count": self.parameter(task.chunks)}
        for own, source in sources.items():
            offset = f" + {len(self.failures)}" if isinstance(source, FirstFailure) else ""
            arguments[name_of(own)] = self.parameter(source, own) + offset
        self.failures += [(len(self.group.launches) + index, message) for index, message in task.failures]
        self.group.launches += task.group.launches if task.group else []
        has_work = any_holds([(sources[size], truth) for size, truth in routine.guards])  # type: ignore[misc]
        team = sources.get(routine.team) or as_dim(routine.team.constant)
        self.blocks = Dim.computed(_end, self.blocks, has_work, task.chunks, team, as_dim(self.room(task)))
        self.ends[task] = self.parameter(self.blocks)

    def task(self) -> Task:
        writes = [storage for task in self.tasks for storage in task.writes]
        guarded = all(routine_of(task).guards for task in self.tasks)
        routine = emit.Merged(
            [*self.parameters.values()],
            [],
            [],
            team=cast(self.threads, INT),
            guards=[(self.parameters[self.blocks], True)] if guarded else [],  # type: ignore[list-item]
            parts=[*dict.fromkeys(task.routine for task in self.tasks)],
            source=self.source({self.parameters[storage] for storage in writes}),
        )
        return Task(routine, [*self.parameters], self.blocks, ONE, writes, self.group, self.failures)

    def source(self, written: set[Expr | Buffer]) -> str:
        runs = [list(run) for _, run in groupby(self.tasks, self.codes.__getitem__)]
        for number, (task, *_) in enumerate(runs):
            own = listed(self.codes[task].parameters)
            with self.braces(
                f"INLINE void part{number}(i64* status, i64 chunk, i64 chunks, int place, char* shared{own})"
            ):
                self.paste(self.codes[task].body)
        shared = max(code.shared for code in self.codes.values())
        with self.kernel(declarations(self.parameters.values(), written), shared):
            self.leave_on_failure(str(self.threads), bool(self.failures))
            self.bisect([(run[-1], partial(self.call, number, run)) for number, run in enumerate(runs)])
        return str(self)

    def bisect(self, cases: Sequence[tuple[Task, Callable[[], None]]]) -> None:
        """Branch to the first case whose task ends after this block."""
        if len(cases) == 1:
            cases[0][1]()
            return
        middle = len(cases) // 2
        with self.braces(f"if (blockIdx.x < {self.ends[cases[middle - 1][0]]})"):
            self.bisect(cases[:middle])
        with self.braces("else"):
            self.bisect(cases[middle:])

    def call(self, number: int, run: list[Task]) -> None:
        """Pick the arguments of one of these tasks, and call the code that they share."""
        code, given = self.codes[run[0]], [self.arguments[task] for task in run]
        differing = {name for own in given for name in own if own[name] != given[0][name]}
        for name, type in (("first", "i64"), ("count", "i64"), *code.parameters):
            value = "" if name in differing else f" = {given[0][name]}"
            self.line(f"{type.removesuffix(RESTRICT)} {name}{value};")
        picks = (" ".join(f"{name} = {own[name]};" for name in own if name in differing) for own in given)
        self.bisect([(task, partial(self.line, pick)) for task, pick in zip(run, picks, strict=True)])
        self.line(f"const int team = {code.team}, place = threadIdx.x / team;")
        self.line(f"const int teams = team > {WARP} ? 1 : {self.room(run[0])} / team;")
        self.line("const i64 chunk = (blockIdx.x - first) * teams + place;")
        names = "".join(f", {name}" for name, _ in code.parameters)
        shared = "shared" if code.shared else "nullptr"
        # A team above a warp may not fill the block. The other warps exit whole, and barriers wait only for
        # threads that have not exited (PTX ISA, "exit" and "barrier").
        self.line("if (place >= teams || chunk >= count) return;")
        self.line(f"part{number}(status, chunk, count, place, {shared}{names});")
