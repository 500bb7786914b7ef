"""Calls a user's step once, and moves the operations that differ from step to step into a Step.

The step is built in the user's own program. So parameters are declared there as anywhere else, and what uses
outer variables alone stays there, and is computed once.

An input's depth counts the LoD levels from the loop's sequences down to its rows. It is 0 for a value with a
row for each sequence, 1 for one with a sequence for each, and None for one that all sequences share.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from miniflow.core.dims import Dim
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.program import Operation, Program, flatten, map_slots
from miniflow.core.subprogram import Statement
from miniflow.core.variable import Variable
from miniflow.distributed.mixing import declare_mixing
from miniflow.distributed.sharding import MixingError, Sharding
from miniflow.distributed.splits import Split
from miniflow.ops import collective
from miniflow.ops.axes import transpose
from miniflow.ops.basic import reshape
from miniflow.ops.linalg import cos_sim
from miniflow.ops.loops import Depth, Step, broadcast_rows, sequences_of
from miniflow.ops.optimizers import increment

declare_mixing(broadcast_rows, {})


class OpenStep(Step):
    """A step that is being built, with the outer variable that each of its inputs stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[Variable, tuple[Variable, Depth]] = {}  # with their initial values
        self.stacked: dict[Variable, Variable] = {}  # values of which all steps' rows are known outside
        self.outer: dict[Variable, tuple[Variable, Depth]] = {}
        self.seeds: dict[Variable, Variable] = {}

    def add_state(self, init: Variable, depth: Depth = 0) -> Variable:
        self.states[state := self.input("state", init, depth)] = init, depth
        return state

    def add_rows(self, x: Variable) -> Variable:
        self.stacked[row := self.input("x", x, 0)] = x
        return row


class TracedStep(OpenStep):
    """`levels` counts the LoD levels above the loop's sequences, and `along` has the rows that it visits."""

    def __init__(self, outer_program: Program, levels: int, along: Collection[Dim] = ()) -> None:
        super().__init__()
        self.outer_program, self.levels, self.along = outer_program, levels, along
        self._inner: dict[Variable, Variable] = {}  # by the variable that the user's function saw
        self._inputs: dict[tuple[Variable, Depth], Variable] = {}
        self._seed_inputs: dict[Variable, Variable] = {}

    def trace(self, function: Callable[..., Any], inputs: Sequence[Variable]) -> Any:
        """Call `function` on stand-ins for these inputs. Pass the variables that it returns to `result`."""
        program, first = self.outer_program, len(self.outer_program.operations)
        stand_ins = [variable.like() for variable in inputs]
        for stand_in, variable in zip(stand_ins, inputs, strict=True):
            program.add(stand_in, program.unique_name(variable.name))
            self._inner[stand_in] = variable
        try:
            with program:
                returned = function(*stand_ins)
        finally:
            repeated = [v for op in program.operations[first:] if _repeats(op) for v in flatten(op.outputs)]
            operations = program.take_out([*stand_ins, *repeated])
        for operation in operations:
            self._copy(operation)
        return returned

    def _copy(self, operation: Operation) -> None:
        op: Any = operation.op
        if operation.forward or operation.updates_state or op.infer.__module__ == collective.__name__:
            refused = "take gradients" if operation.forward else "talk to other ranks"
            if operation.updates_state:
                refused = "change a parameter, as `assign` and `batch_norm` do"
            raise InvalidError(f"a step cannot {refused}; do that outside the loop").at(operation)
        given = {slot: held for slot, held in operation.inputs.items() if slot != "Seed"}
        if self._inner.keys().isdisjoint(flatten(given)):  # a random op on outer values alone
            depths = {v: self._guess_depth(v) for v in flatten(given)}
        else:
            depths = self._paired_depths(operation)

        def seen(variable: Variable) -> Variable:
            if depths.get(variable) is None and (axis := self._paired_axis(operation, variable)):
                return self._seen_along(variable, axis)
            return self._seen(variable, depths.get(variable), operation)

        inputs = map_slots(seen, given)
        inputs |= map_slots(self._seed, {s: held for s, held in operation.inputs.items() if s not in given})
        with self.program:
            copy = Statement.of(operation).append(inputs)
        self._inner.update(zip(flatten(operation.outputs), flatten(copy.outputs), strict=True))

    def _guess_depth(self, outer: Variable) -> Depth:
        return max(outer.lod_level - self.levels, 0) if outer.shape[:1] == (-1,) else None

    def _seen(self, outer: Variable, depth: Depth, reader: Operation | None = None) -> Variable:
        """The step's own variable for one of the user's. An outer one becomes an input, of this depth."""
        if outer in self._inner:
            return self._inner[outer]
        if depth == 0 and (outer.rows.copy_of or outer.rows) in self.along:
            error = InvalidError(
                f"{outer!r} has the rows of all steps, where the step needs one row for each sequence; "
                "pass it in `xs`, and use the row that the step is given"
            )
            raise error.at(reader) if reader else error
        if (outer, depth) not in self._inputs:
            self._inputs[outer, depth] = inner = self.input("outer", outer, depth)
            self.outer[inner] = outer, depth
        return self._inputs[outer, depth]

    def _seen_along(self, outer: Variable, axis: int) -> Variable:
        """Like `_seen`, for an outer variable whose sequences lie along a later axis. It is transposed."""
        others = [other for other in range(outer.ndim) if other != axis]
        with self.outer_program:
            by_rows = transpose(outer, [axis, *others])
        inner = self._seen(by_rows, 0)
        with self.program:
            return transpose(inner, [*range(1, axis + 1), 0, *range(axis + 1, outer.ndim)])

    def _seed(self, outer: Variable) -> Variable:
        if outer not in self._inner and outer not in self._seed_inputs:
            self._seed_inputs[outer] = inner = self.input("seed", outer, None)
            self.seeds[inner] = outer
        return self._inner.get(outer) or self._seed_inputs[outer]

    def _paired_depths(self, operation: Operation) -> dict[Variable, Depth]:
        """The depths of the outer inputs whose rows this operation matches with the step's.

        The op is inferred again with new Dims for their rows, since all fixed sizes of 4 are one Dim.
        """
        variables = flatten(operation.inputs)
        outer = [v for v in variables if v not in self._inner and v.dims and not _is_one_row(v)]
        unfixed = [v for v in outer if v.rows.size is None]
        # A step sees no levels above its sequences. But a shared input may need them, or its fixed size.
        for renewed, above in product((outer, unfixed), (self.levels, 0)):
            stand_ins = {v: v.like(rows=_renewed(v.rows, v.lod_level - above)) for v in renewed}
            if depth_of := self._inferred_depths(operation, stand_ins):
                found = {v: depth_of(stand_ins[v].rows) for v in renewed}
                return {v: depth for v, depth in found.items() if (depth or 0) <= v.lod_level}
        return {}

    def _paired_axis(self, operation: Operation, variable: Variable) -> int | None:
        """The later axis of an outer input that this operation matches with the step's rows, as in `c.T`."""
        for axis, dim in enumerate(() if variable in self._inner or variable.lod_level else variable.dims):
            if axis and dim.size != 1:
                stand_in = variable.like([*variable.dims[:axis], Dim(dim.label), *variable.dims[axis + 1 :]])
                depth_of = self._inferred_depths(operation, {variable: stand_in})
                if depth_of and depth_of(stand_in.dims[axis]) == 0:
                    return axis
        return None

    def _inferred_depths(
        self, operation: Operation, renewed: dict[Variable, Variable]
    ) -> Callable[[Dim], Depth] | None:
        """Infer an op again with some inputs replaced. Gives each Dim's depth, or None if the op refuses."""
        stand_ins = {v: self._inner.get(v, v).like() for v in flatten(operation.inputs)} | renewed
        with Program(seed=0) as scratch, suppress(MiniflowError):
            for stand_in in stand_ins.values():
                scratch.add(stand_in, scratch.unique_name("input"))
            again = Statement.of(operation).append(map_slots(stand_ins.__getitem__, operation.inputs))
            pairs = again.inference.agreements
            if again.op in (cos_sim, broadcast_rows):  # they only `check` rows, since one may serve all
                levels_up = again.attrs.get("depth", 0)
                pairs.append((again.inputs["X"].rows, sequences_of(again.inputs["Y"].rows, levels_up)))
            return _depths_from(self.rows, pairs)
        return None

    def result(self, returned: Variable) -> Variable:
        """A variable that the user's function returned, with a row for each sequence."""
        returned = returned.original
        if not returned.dims:
            raise InvalidError(f"a step must return a row for each sequence, but {returned!r} is 0-D")
        inner = self._seen(returned, None if _is_one_row(returned) else 0)
        if inner.rows is not self.rows and not inner.rows.ragged:
            with self.program:
                inner = broadcast_rows(inner, self.program.feeds[0])
        if not self.stacks(inner):
            wanted = "one row for each sequence, of a shape that is the same at every step"
            raise InvalidError(f"a step must return {wanted}, but returned {returned!r}")
        return inner

    def check_sequences_stay_apart(self, results: list[Variable]) -> None:
        splits = {v: {0: Split()} for v in self.program.feeds if v.dims and self.varies(v.rows)}
        try:
            joins = Sharding(self.program, results, splits).joins
        except MixingError as error:
            place, cause = error.refusal
            hint = cause[cause.find(" (") :] if " (" in cause else ""
            message = _RESHAPES if getattr(place, "op", None) is reshape else _MIXES + hint
            raise InvalidError(message).at(place) from None
        if mixing := [operation for operation, join in joins.items() if join != "pad"]:
            raise InvalidError(_MIXES).at(mixing[0])


_APART = "a step sees only the sequences that are still running, so it must keep them apart"
_MIXES = f"{_APART}, but this mixes them"
_RESHAPES = (
    f"{_APART}, and a reshape does so only on the first axis; transpose the sequences to axis 0, and write "
    "`x.reshape(x.shape[0], ...)`"
)


def _repeats(operation: Operation) -> bool:
    """Whether it would differ from step to step even on outer values alone.

    That is a random op, or an update of a parameter other than a random op's counter.
    """
    return "Seed" in operation.inputs or (operation.updates_state and operation.op is not increment)


def _is_one_row(variable: Variable) -> bool:
    return variable.rows.size == 1 and not variable.lod_level


def _renewed(rows: Dim, levels: int) -> Dim:
    return Dim(rows.label, None, _renewed(rows.parent, levels - 1) if levels > 0 else None)


def _depths_from(rows: Dim, pairs: Iterable[tuple[Dim, Dim]]) -> Callable[[Dim], Depth]:
    """A function that gives how many LoD levels a dimension lies below `rows`, if these pairs agree."""
    known, both_ways = {rows: 0}, [ordered for pair in pairs for ordered in (pair, pair[::-1])]

    def depth_of(dim: Dim) -> Depth:
        dim = dim.copy_of or dim
        if dim in known or not dim.ragged:
            return known.get(dim)
        above = depth_of(dim.parent)
        return None if above is None else above + 1

    for _ in both_ways:
        for first, second in both_ways:
            if second.size is None and depth_of(second) is None and (depth := depth_of(first)) is not None:
                known[second.copy_of or second] = depth
    return depth_of
