"""Program: a list of operations over variables. It is data, and holds no values."""

from __future__ import annotations

import copy
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias
from weakref import WeakSet

from miniflow.core.dims import Dim, OffsetsOf
from miniflow.core.errors import InvalidError, NotFoundError, WrongTypeError, not_found
from miniflow.core.inference import Inference
from miniflow.core.registry import registry
from miniflow.core.variable import Parameter, Variable
from miniflow.display import listing

if TYPE_CHECKING:
    from miniflow.core.grad import GradOp
    from miniflow.core.op import Op

Slots: TypeAlias = dict[str, Any]  # slot -> a variable, or a tuple of them
Variables: TypeAlias = Variable | str | Sequence[Variable | str]  # one or several, themselves or by name
Role: TypeAlias = Literal["forward", "backward", "optimize"]

_entered: ContextVar[tuple[Program, ...]] = ContextVar("entered_programs", default=())


def listed(held: Any) -> list[Any]:
    """What one slot holds, whether it is a list slot or not."""
    return list(held) if isinstance(held, tuple) else [held]


def flatten(slots: Mapping[str, Any]) -> list[Any]:
    """Everything in these slots, with list slots spread out."""
    return [item for held in slots.values() for item in listed(held)]


def map_slots(function: Callable[[Any], Any], slots: Mapping[str, Any]) -> dict[str, Any]:
    """The same slots, with `function` applied to everything in them."""
    return {
        slot: tuple(map(function, held)) if isinstance(held, tuple) else function(held)
        for slot, held in slots.items()
    }


@dataclass(eq=False, repr=False)
class Operation:
    """One use of an op in a program."""

    op: Op | GradOp
    inputs: Slots
    outputs: Slots
    attrs: Mapping[str, Any]
    inference: Inference
    forward: Operation | None = None  # for a grad op: the operation that it differentiates
    role: Role = "forward"
    kernel: Any = None  # in place of the registry's, for an operation that was made for one plan

    @property
    def type(self) -> str:
        return self.op.type

    @property
    def updates_state(self) -> bool:
        return any(isinstance(output.updates, Parameter) for output in flatten(self.outputs))

    @property
    def given_attrs(self) -> dict[str, Any]:
        """The attributes that differ from their defaults. A grad op's are those of its forward op."""
        declared: dict[str, Any] = getattr(self.op, "attributes", {})
        return {
            name: self.attrs[name] for name, (_, default) in declared.items() if self.attrs[name] != default
        }

    def dims(self) -> list[Dim]:
        """The sizes that must be bound, and so checked, before this operation runs."""
        variables = flatten(self.inputs) + flatten(self.outputs)
        agreed = [dim for pair in self.inference.agreements for dim in pair]
        return [dim for variable in variables for dim in variable.dims] + agreed + self.inference.checks

    def __repr__(self) -> str:
        return str(self.inference)


class _Family(WeakSet["Program"]):
    """A program and its clones. A copy starts empty, and the programs that are copied with it join it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Family, ()


class Program:
    """A graph. Ops called inside `with program:` are appended to it."""

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise InvalidError(f"seed must be None or a whole number from 0 up, but is {seed!r}")
        self.seed = secrets.randbits(63) if seed is None else int(seed)
        self._variables: dict[Variable, None] = {}  # an ordered set; first, so that pickling follows it
        self.operations: list[Operation] = []
        self.for_test = False
        self.loaded: frozenset[str] | None = None  # for a program from a file: its parameters' names there
        self.unpruned: Program | None = None  # for a pruned program: the whole one
        self.sharded: frozenset[Parameter] = frozenset()  # the tables whose rows are split among the ranks
        self.version = 0  # counts changes, so that executors know when to plan again
        self._generation = 0  # how many clonings lie between it and a program that was built
        self.plans: dict[tuple[Any, ...], Any] = {}  # executors keep them here, to be freed with the program
        self._family = _Family([self])
        self._aliases: dict[Variable, Variable] = {}
        self._by_name: dict[str, Variable] = {}
        self._stems: Counter[str] = Counter()
        self._role: Role = "forward"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plans": {}, "_aliases": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._family.add(self)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __contains__(self, variable: object) -> bool:
        return variable in self._variables

    def __repr__(self) -> str:
        return listing.listing(self)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return listing.dot(self)

    def _repr_svg_(self) -> str | None:
        """The picture that notebooks show; they show the listing if Graphviz is not installed."""
        return listing.svg(self)

    def active(self, *others: Variable) -> Program:
        """The program to which an op on this program's variables and on `others` is appended.

        That is the entered program, if any. Otherwise a clone wins over its source, since it holds the
        variables of both.
        """
        if entered := _entered.get():
            return entered[-1]
        return max([self, *(other.program for other in others)], key=lambda program: program._generation)

    @property
    def variables(self) -> list[Variable]:
        return list(self._variables)

    @property
    def parameters(self) -> list[Parameter]:
        return [variable for variable in self._variables if isinstance(variable, Parameter)]

    @property
    def feeds(self) -> list[Variable]:
        return [v for v in self._variables if v.producer is None and not isinstance(v, Parameter)]

    def var(self, name: str | Variable) -> Variable:
        """The variable of this name. Given a variable, check that it is in this program.

        In a clone, a name gives an alias, so that ops on it are appended to the clone and not to its source.
        """
        if isinstance(name, Variable):
            if name not in self._variables:
                hint = "" if name in name.program else "; if a loop's step made it, return it from the step"
                raise NotFoundError(f"{name!r} is not in this program{hint}")
            return name.original
        if not isinstance(name, str):
            raise WrongTypeError(f"expected a variable or its name, but got a {type(name).__name__}")
        if name not in self._by_name:
            raise not_found("variable", name, self._by_name)
        variable = self._by_name[name]
        if variable.program is self:
            return variable
        return self._aliases.setdefault(variable, variable.seen_from(self))

    def resolve(self, variables: Variables) -> list[Variable]:
        """Apply `var` to one variable or name, or to each of several."""
        return [*map(self.var, [variables] if isinstance(variables, Variable | str) else variables)]

    def find(self, name: str) -> Variable | None:
        return self._by_name.get(name)

    def unique_name(self, stem: str) -> str:
        """`stem`, numbered if a variable already has that name."""
        name = stem
        while name in self._by_name:
            self._stems[stem] += 1
            name = f"{stem}_{self._stems[stem]}"
        return name

    def add(self, variable: Variable, name: str) -> None:
        self.rename(variable, name)
        variable.program = self
        self._variables[variable] = None

    def rename(self, variable: Variable, name: str) -> None:
        """Name a variable, here and in the clones and sources that share it."""
        if not isinstance(name, str) or not name:
            raise WrongTypeError(f"a name must be a non-empty string, but is {name!r}")
        variable = variable.original
        if isinstance(variable, Parameter) and variable.stored and name != variable.name:
            raise InvalidError(
                f"{variable!r} has a value under that name, which it would lose; name it before its first "
                f"run, or copy the value: `scope[{name!r}] = scope[{variable.name!r}]`"
            )
        holders = [self]
        if variable in self:
            holders += [other for other in self._family if other is not self and variable in other]
        for program in holders:
            if program._by_name.get(name, variable) is not variable:
                which = "this program" if program is self else f"a clone or source that shares {variable!r}"
                raise InvalidError(f"{which} already has a variable named {name!r}")
        for program in holders:
            program._by_name.pop(variable.name, None)
            program._by_name[name] = variable
            program.version += 1
        variable.name = name

    def append(self, operation: Operation) -> None:
        """Add an inferred operation, and name its outputs."""
        operation.role = self._role
        for slot, held in operation.outputs.items():
            for output in listed(held):
                self.add(output, self.unique_name(operation.type + ("" if slot == "Out" else f".{slot}")))
                output.producer = operation
        self.operations.append(operation)

    def remove(self, operation: Operation) -> None:
        """Take out an operation whose outputs nothing reads."""
        self.operations.remove(operation)
        self._forget(flatten(operation.outputs))

    def take_out(self, sources: Iterable[Variable]) -> list[Operation]:
        """Remove these variables and all that depends on them. Returns the operations that went."""
        gone, taken = set(sources), dict[Operation, None]()
        for operation in self.operations:
            if not gone.isdisjoint(flatten(operation.inputs) + flatten(operation.outputs)):
                gone.update(flatten(operation.outputs))
                taken[operation] = None
        self.operations[:] = [operation for operation in self.operations if operation not in taken]
        self._forget(gone)
        return list(taken)

    def _forget(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            del self._variables[variable], self._by_name[variable.name]
        self.version += 1

    def append_op(
        self, type: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None
    ) -> Slots:
        with self:
            return append_op(type, inputs, attrs)

    @contextmanager
    def building(self, role: Role) -> Iterator[None]:
        """Enter the program to append operations of one role. An error takes them all out again."""
        outer, self._role = self._role, role
        operations, variables = len(self.operations), len(self._variables)
        try:
            with self:
                yield
        except BaseException:
            del self.operations[operations:]
            self._forget(self.variables[variables:])
            raise
        finally:
            self._role = outer

    def needed(self, targets: Iterable[Variable]) -> tuple[list[Operation], set[object]]:
        """The operations that `targets` need, in order, and everything reached on the way."""
        reached: set[object] = set()
        pending: list[object] = list(targets)
        while pending:
            node = pending.pop()
            if node is None or node in reached:
                continue
            reached.add(node)
            match node:
                case Variable():
                    pending += [node.producer, *node.dims]
                case Operation():
                    pending += flatten(node.inputs) + node.dims()
                case Dim():
                    pending += [node.feed, *node.sources, node.parent if node.ragged else None]
                case OffsetsOf():
                    pending.append(node.dim)
        return [operation for operation in self.operations if operation in reached], reached

    def clone(self, for_test: bool = False) -> Program:
        """A copy that shares this program's variables.

        With `for_test`, only the forward part, in inference mode: running it changes no state.
        """
        dropped: set[Variable] = set()
        for operation in self.operations if for_test else ():
            trains = operation.role != "forward" or operation.updates_state
            if trains or not dropped.isdisjoint(flatten(operation.inputs)):
                dropped.update(flatten(operation.outputs))
        return self._subset([v for v in self._variables if v not in dropped], for_test or self.for_test)

    def prune(self, targets: Variables) -> Program:
        """A program for inference that holds only what `targets` need."""
        wanted = self.resolve(targets)
        # A grad op is defined by its forward operation, so that stays too, though no run may need it.
        forward = [operation.forward for operation in self.needed(wanted)[0] if operation.forward]
        operations, reached = self.needed(wanted + [v for op in forward for v in flatten(op.outputs)])
        for operation in operations:
            if operation.updates_state:
                raise InvalidError(
                    f"a program for inference changes no state, but the targets need {operation}"
                )
        kept = [v for v in self._variables if v in reached or v.producer in reached]
        pruned = self._subset(kept, for_test=True)
        pruned.unpruned = self.unpruned or self
        return pruned

    def _subset(self, variables: list[Variable], for_test: bool) -> Program:
        subset = copy.copy(self)
        producers = {variable.producer for variable in variables}
        subset.operations = [operation for operation in self.operations if operation in producers]
        subset.for_test, subset._generation = for_test, self._generation + 1
        subset._variables = dict.fromkeys(variables)
        subset._by_name = {variable.name: variable for variable in variables}
        subset._stems = self._stems.copy()
        return subset


def current_program(*variables: object) -> Program:
    """The entered program, or else the one that these variables were made in."""
    if entered := _entered.get():
        return entered[-1]
    if given := [variable for variable in variables if isinstance(variable, Variable)]:
        return given[0].program.active(*given)
    raise InvalidError("no program is being built; do this inside `with mf.Program() as program:`")


def append_op(type: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None) -> Slots:
    """Append any op by its type name: variables by slot in, variables by slot out."""
    return dict(registry.op(type).append(inputs, attrs or {}).outputs)
