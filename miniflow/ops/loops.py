"""Ops that run a step many times. `miniflow.loops` builds them from a Python function.

A step has a row for each sequence that is still running. Each of its other inputs has a *depth*: 0 if it has
a row for each sequence, 1 if it has a sequence of rows for each, and so on; or None if all share it whole.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from miniflow.core.dims import ONE, Dim, OffsetsOf, agree, check
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.lod import Lengths
from miniflow.core.op import Op, op
from miniflow.core.program import Program, Slots
from miniflow.core.registry import registry
from miniflow.core.subprogram import Subprogram
from miniflow.core.variable import Variable, same_type
from miniflow.ops.checks import (
    Frozen,
    Int64,
    rank,
    same_dtype,
    twin,
)
from miniflow.ops.random import check_seed

Depth = int | None
Depths = Annotated[Sequence[NonNegativeInt | None], Frozen]


class Step:
    """A loop's step as a program of its own. Its feeds stand for what the loop gives it."""

    def __init__(self, rows: Dim | None = None, level: Callable[[Dim, int], Dim] | None = None) -> None:
        """`level` gives the step's rows of a value, from that value's own rows and its depth."""
        self.program = Program(seed=0)
        self.rows = rows or Dim("the number of sequences in a step")
        self.level = level or self._new_level
        self._levels: dict[tuple[Dim, int], Dim] = {}

    def _new_level(self, rows: Dim, depth: int) -> Dim:
        if depth and (rows, depth) not in self._levels:
            self._levels[rows, depth] = Dim(rows.label, None, self._new_level(rows.parent, depth - 1))
        return self._levels[rows, depth] if depth else self.rows

    def input(self, stem: str, outer: Variable, depth: Depth) -> Variable:
        """A new input: what the step sees of an outer variable."""
        inner = outer.like() if depth is None else outer.like(rows=self.level(outer.rows, depth))
        self.program.add(inner, self.program.unique_name(stem))
        return inner

    def call(self, body: Subprogram, inputs: Sequence[tuple[Variable, Depth]]) -> Mapping[str, Variable]:
        """Build `body` on these outer variables. Returns every value, by name."""
        with self.program:
            return body.append([self.input("input", outer, depth) for outer, depth in inputs])

    def varies(self, size: object) -> bool:
        """Whether a size, or a source of one, may differ from step to step."""
        if isinstance(size, Variable):
            return size in self.program
        dim = size.dim if isinstance(size, OffsetsOf) else size
        if not isinstance(dim, Dim):
            return False
        return dim is self.rows or any(map(self.varies, (*dim.sources, dim.parent if dim.ragged else None)))

    def stacks(self, value: Variable) -> bool:
        """Whether it has one row for each sequence, so that all steps' rows make one tensor."""
        return value.dims[:1] == (self.rows,) and not any(map(self.varies, value.dims[1:]))


class _ScanOp(Op):
    """An op whose body returns its outputs by slot, since their number depends on the step."""

    def __init__(self, infer: Any) -> None:
        super().__init__(infer, (), ["Seed"], None)
        registry.add_op(self)

    def _checked_outputs(self, result: Slots) -> Slots:
        return result

    def __reduce__(self) -> str:
        return self.type  # its name in this module


def _with_depths(variables: Sequence[Variable], depths: Sequence[Depth]) -> list[tuple[Variable, Depth]]:
    if len(variables) != len(depths):
        raise InvalidError(f"expected a depth for each of {len(variables)} inputs, but got {len(depths)}")
    return list(zip(variables, depths, strict=True))


def sequences_of(rows: Dim, depth: int) -> Dim:
    """The level that has one entry for each of a loop's sequences."""
    return sequences_of(rows.parent, depth - 1) if depth else rows


def scan_inputs(inputs: Slots, attrs: Mapping[str, Any]) -> list[tuple[Variable, Depth]]:
    """The inputs of a `scan` in the order that its step takes them, with their depths."""
    return [
        *_with_depths(inputs.get("Init") or (), attrs["init_depths"]),
        *((x, 0) for x in inputs["X"]),
        *_with_depths(inputs.get("Outer") or (), attrs["outer_depths"]),
        *((seed, None) for seed in inputs.get("Seed") or ()),
    ]


def _check_next_states(body: Subprogram, values: Mapping[str, Variable], count: int) -> None:
    for before, after in zip(body.inputs[:count], body.results[:count], strict=True):
        if not same_type(values[after], values[before]):
            raise InvalidError(f"the step turns the state {values[before]!r} into {values[after]!r}")


def _check_seeds(seeds: Sequence[Variable] | None) -> None:
    for seed in seeds or ():
        check_seed(seed)


@_ScanOp
def scan(
    x: Sequence[Variable],
    step: Subprogram,
    init: Sequence[Variable] | None = None,
    outer: Sequence[Variable] | None = None,
    seed: Sequence[Variable] | None = None,
    init_depths: Depths = (),
    outer_depths: Depths = (),
    reverse: bool = False,
    backward: bool = False,
) -> Any:
    """Run a step along the sequences of X. `layers.scan` builds this op from a function.

    The step takes the states, a row of each X, each Outer, and each Seed hashed with the step's number. It
    returns the next states and then its outputs, which become Final0, Final1, ... and Out0, Out1, ...
    `reverse` starts from each sequence's last row. `backward` runs the same steps in the opposite order.
    """
    rows, init = agree(*(each.rows for each in x)), init or ()
    _check_seeds(seed)
    for variable, depth in _with_depths([*init, *(outer or ())], [*init_depths, *outer_depths]):
        if depth is not None:
            agree(rows.parent, sequences_of(variable.rows, depth))
    slots = {"Init": init, "X": x, "Outer": outer, "Seed": seed}
    inner = Step()
    values = inner.call(step, scan_inputs(slots, {"init_depths": init_depths, "outer_depths": outer_depths}))
    _check_next_states(step, values, len(init))
    outputs = {f"Final{i}": state.like() for i, state in enumerate(init)}
    for i, name in enumerate(step.results[len(init) :]):
        if not inner.stacks(values[name]):
            raise InvalidError(
                f"an output of the step needs a row for each sequence, but is {values[name]!r}"
            )
        outputs[f"Out{i}"] = values[name].like(rows=rows)
    if not backward:  # offer the step's values to the gradient; those that it does not read are dropped
        made = values.keys() - step.inputs[len(init) :]
        saved = {name: value for name, value in values.items() if name in made and inner.stacks(value)}
        side_outputs(**{f"Saved.{name}": value.like(rows=rows) for name, value in saved.items()})
    return outputs


def beam_inputs(inputs: Slots, attrs: Mapping[str, Any]) -> list[tuple[Variable, Depth]]:
    """The inputs of a `beam_search` in the order that its step takes them, with their depths."""
    return [
        *((state, 0) for state in inputs.get("Init") or ()),
        (Variable([1], "int64"), 0),  # stands for the last ids
        *_with_depths(inputs.get("Outer") or (), attrs["outer_depths"]),
        *((seed, None) for seed in inputs.get("Seed") or ()),
    ]


def _hypotheses_found(lengths: np.ndarray, beam_size: int) -> Lengths:
    for first in range(0, len(lengths), beam_size):
        count = 0
        for i in range(first, first + beam_size):
            count += lengths[i] > 0
        yield count


def _lengths_found(lengths: np.ndarray) -> Lengths:
    for i in range(len(lengths)):
        if lengths[i] > 0:
            yield lengths[i]


@op(outputs=["Ids", "Scores"], no_grad=True)
def beam_search(
    step: Subprogram,
    start_id: Int64,
    end_id: Int64,
    beam_size: PositiveInt,
    max_length: PositiveInt,
    init: Sequence[Variable] | None = None,
    outer: Sequence[Variable] | None = None,
    seed: Sequence[Variable] | None = None,
    outer_depths: Depths = (),
) -> tuple[Variable, Variable]:
    """The likeliest Ids for each source, and their Scores. `layers.beam_search` builds this op.

    The step takes the states, the last ids, each Outer, and each Seed hashed with the step's number. It
    returns the next states and the log-probabilities of the next id.
    """
    init, inner = init or (), Step()
    _check_seeds(seed)
    given = [*((state, 0) for state in init), *_with_depths(outer or (), outer_depths)]
    counts = [sequences_of(variable.rows, depth) for variable, depth in given if depth is not None]
    sources = agree(*counts).dense if counts else ONE
    slots = {"Init": init, "Outer": outer, "Seed": seed}
    values = inner.call(step, beam_inputs(slots, {"outer_depths": outer_depths}))
    _check_next_states(step, values, len(init))
    scores = values[step.results[-1]]
    same_dtype(scores)
    if not inner.stacks(scores):
        raise InvalidError(f"log-probabilities need a row for each hypothesis, but are {scores!r}")
    rank(scores, 2)
    side_outputs(Lengths=(lengths := Variable([sources, beam_size], "int64")))  # 0 where none was found
    hypotheses = Dim.computed(_hypotheses_found, lengths, lengths.dims[1], parent=sources)
    ids = Dim.computed(_lengths_found, lengths, parent=hypotheses)
    return Variable([ids], "int64"), scores.like([hypotheses])


def may_be_one_row(x: Variable) -> bool:
    return x.rows.size in (None, 1) and not (x.rows.ragged or x.rows.copy_of)


def _check_rows(rows: int, wanted: int) -> None:
    if rows != wanted and rows != 1:
        raise InvalidError(f"expected one row, or one for each of {wanted} sequences, but got {rows}")


@op(no_grad=["Y"])
def broadcast_rows(x: Variable, y: Variable, depth: NonNegativeInt = 0) -> Variable:
    """X with a row for each row of Y, or for each entry `depth` LoD levels up. A single row is repeated."""
    rows = sequences_of(y.rows, depth)
    if may_be_one_row(x):
        check(_check_rows, x.rows, rows)
    else:
        agree(x.rows, rows)
    return x.like(rows=rows)


broadcast_rows.grad_maker(twin())


def with_rows_of(x: Variable, y: Variable, depth: int = 0) -> Variable:
    """`broadcast_rows`, unless it would change nothing."""
    return x if x.rows is sequences_of(y.rows, depth) else broadcast_rows(x, y, depth)
