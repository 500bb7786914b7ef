"""Follows the batch through a graph, to find the ops whose results depend on how ranks share it."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Literal, NoReturn, TypeAlias

from miniflow.core.dims import product
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.program import Operation, Program, flatten
from miniflow.core.variable import Variable, grad_var_name
from miniflow.distributed import mixing
from miniflow.distributed.splits import PER_RANK, UNEVEN, Split, Splits, Trace
from miniflow.ops import collective
from miniflow.ops.checks import axis_of

# What turns an op's result on one shard into its result on the joined batch.
Join: TypeAlias = Literal["sum", "mean", "rescale", "pad"]

_REDUCTIONS: dict[str, Join] = {
    **dict.fromkeys(["reduce_sum", "squared_l2_norm", "matmul", "mv"], "sum"),
    **dict.fromkeys(["mean", "reduce_mean"], "mean"),
}
PADDED_AXIS = {"sequence_pad": 1, "sequence_mask": -1}  # by default as long as the longest sequence


class MixingError(InvalidError):
    """An operation whose result depends on which examples are in the batch."""

    refusal: tuple[object, str]  # the op or variable at fault, and the cause


def refuse(place: object, cause: str = "this mixes the examples of the batch") -> NoReturn:
    error = MixingError(
        f"{cause}, so each rank would see only its own share. Use distributed.all_gather(x) to mean the rows "
        "of all ranks, or distributed.per_rank(x) to mean this rank's alone"
    )
    error.refusal = place, cause
    raise error.at(place)


def operations_for(program: Program, targets: list[Variable]) -> list[Operation]:
    """The operations that `targets` need, with those that their grad ops differentiate."""
    operations = program.needed(targets)[0]
    missing = {operation.forward for operation in operations} - {None, *operations}
    outputs = [v for forward in missing if forward for v in flatten(forward.outputs)]
    return operations_for(program, targets + outputs) if outputs else operations


class Sharding:
    """Finds how each value that `targets` need is split among the ranks, and which ops need a join.

    It raises for an op that mixes examples in a way that no join can mend.
    """

    def __init__(
        self, program: Program, targets: list[Variable], given: dict[Variable, Splits] | None = None
    ) -> None:
        """`given` says how the feeds are split, if their shapes should not decide."""
        self.operations = operations_for(program, targets)
        self.joins: dict[Operation, Join] = {}
        self._per_rank_reductions: dict[Operation, Join] = {}
        self._read = {*targets, *(v for op in self.operations if not op.forward for v in flatten(op.inputs))}
        reached = program.needed([*targets, *(v for op in self.operations for v in flatten(op.outputs))])[1]
        # A value is a key if it differs between ranks, even if none of its axes is split.
        self.splits: dict[Variable, Splits] = given or _fed_splits([v for v in program.feeds if v in reached])
        for operation in self.operations:
            self._follow(operation)
        self._join_final_reductions()

    def _follow(self, operation: Operation) -> None:
        differs = any(variable in self.splits for variable in flatten(operation.inputs))
        if operation.forward:
            self._follow_gradient(operation, operation.forward, differs)
        elif operation.op.infer.__module__ == collective.__name__:  # type: ignore[union-attr]
            self._follow_collective(operation)
        elif operation.type == "reshape" and _of_batch(self.splits.get(operation.inputs["X"], {}).values()):
            self._follow_reshape(operation)
        elif differs or "Seed" in operation.inputs:  # each rank draws its own numbers
            self._follow_dims(operation)

    def _follow_dims(self, operation: Operation) -> None:
        """The rule for any op: each output has the batch on one axis, and nothing is computed across it."""
        try:
            trace = Trace(operation, self.splits, tied=not mixing.is_built_in(operation))
        except MiniflowError:
            refuse(operation, "this needs a fixed size along the batch")
        outputs = {v: trace.output_splits(v) for v in flatten(operation.outputs)}
        batch = trace.batch_axes()
        if trace.ties_batch_to_fixed_rows():
            refuse(operation, "this pairs the rows of the batch with rows that all ranks have")
        if operation.type == "concat" and self._stack(operation, outputs):
            pass
        elif len({axis.split.order for axis in batch}) > 1:
            refuse(operation, "this pairs rows that `concat` put in different orders")
        elif operation.type in _REDUCTIONS and trace.has_split_input and not any(outputs.values()):
            (self.joins if batch else self._per_rank_reductions)[operation] = _REDUCTIONS[operation.type]
            if batch:
                return
        elif batch:
            self._pad_to_longest(operation, outputs)
            self._check_examples_stay_apart(operation, trace, outputs)
        normalizes = operation.type == "sigmoid_cross_entropy_with_logits" and operation.attrs["normalize"]
        if normalizes and trace.has_split_input:
            self.joins[operation] = "rescale"
        self.splits.update(outputs)

    def _check_examples_stay_apart(
        self, operation: Operation, trace: Trace, outputs: dict[Variable, Splits]
    ) -> None:
        returned = flatten({slot: operation.outputs[slot] for slot in operation.op.outputs})  # type: ignore[union-attr]
        kept = {}  # each output's axis of the batch
        for variable in (v for v in outputs if v in self._read or v in set(returned)):
            axes = [axis for axis, split in outputs[variable].items() if not split.per_rank]
            if len(axes) != 1 or outputs[variable][axes[0]] is UNEVEN:
                refuse(operation)
            kept[variable] = axes[0]
        if cause := mixing.find(trace, kept):
            refuse(operation, cause)

    def _stack(self, operation: Operation, outputs: dict[Variable, Splits]) -> bool:
        """If a `concat` puts parts of the batch end to end, note its order of rows and return True."""
        out = operation.outputs["Out"]
        axis = axis_of(out, operation.attrs["axis"])
        parts = [(x.dims[axis], self.splits.get(x, {}).get(axis)) for x in operation.inputs["X"]]
        if stacks := all(split and not split.per_rank for _, split in parts):
            outputs[out][axis] = Split(order=tuple(parts))
        return stacks

    def _pad_to_longest(self, operation: Operation, outputs: dict[Variable, Splits]) -> None:
        """Padding to this rank's longest sequence is joined by padding to the longest on any rank."""
        pad_value = operation.inputs.get("PadValue")  # it must be known to be one number, or one row
        if operation.type in PADDED_AXIS and (pad_value is None or -1 not in pad_value.shape):
            out = flatten(operation.outputs)[0]
            if outputs[out].get(axis := axis_of(out, PADDED_AXIS[operation.type])) is UNEVEN:
                del outputs[out][axis]
                self.joins[operation] = "pad"

    def _follow_reshape(self, operation: Operation) -> None:
        """The batch must stay on the first axis, and each example must fill whole rows."""
        x, out, shape = operation.inputs["X"], operation.outputs["Out"], operation.attrs["shape"]
        rows = self.splits[x].get(0)
        if not rows or rows.per_rank or not shape or (x.rows.size is None and shape[0] > 0):
            refuse(operation)
        old, new = (prod(size for size in v.shape[1:] if size > 0) for v in (x, out))
        if shape[0] != 0 and rows.group * old % new:
            refuse(operation)
        self.splits[out] = {0: replace(rows, group=rows.group * old // new) if shape[0] else rows}
        if len(self.splits[x]) > 1:
            self.splits[out] |= {axis: PER_RANK for axis, size in enumerate(out.shape) if axis and size < 0}

    def _follow_collective(self, operation: Operation) -> None:
        if operation.op not in (collective.all_gather, collective.per_rank, collective.row_offset):
            raise InvalidError(
                "a loss cannot use this op, since `minimize` adds those that it needs; "
                "see distributed.all_gather and distributed.per_rank"
            ).at(operation)
        x, out = operation.inputs["X"], operation.outputs["Out"]
        if operation.op is collective.per_rank:
            if x in self.splits:
                self.splits[out] = dict.fromkeys(self.splits[x], PER_RANK)
        elif x not in self.splits or self.splits[x].keys() - {0}:
            raise InvalidError(
                f"distributed.all_gather joins a batch on the first axis alone, but {x!r} "
                + ("is split on another" if x in self.splits else "is the same on all ranks")
                + "; distributed.per_rank(x) means this rank's value"
            ).at(operation)
        elif operation.op is collective.row_offset:
            self.splits[out] = {}

    def _follow_gradient(self, operation: Operation, forward: Operation, differs: bool) -> None:
        """A gradient inside the loss is split as its variable is. That of a shared variable is a sum."""
        join = self.joins.get(forward)
        if join == "pad" or forward.op is collective.all_gather:
            refuse(operation, "ranks cannot join a gradient through this op inside a loss")
        on_batch = any(_of_batch(self.splits.get(v, {}).values()) for v in flatten(forward.inputs))
        if join in ("mean", "rescale"):
            self.joins[operation] = "rescale"
        for slot, held in forward.inputs.items():
            gradients = flatten({slot: operation.outputs.get(grad_var_name(slot), ())})
            for variable, gradient in zip(flatten({slot: held}), gradients, strict=False):
                if variable in self.splits:
                    self.splits[gradient] = self.splits[variable]
                elif on_batch:
                    self.joins[operation] = "sum"
                elif differs or any(v in self.splits for v in flatten(forward.inputs)):
                    self.splits[gradient] = {}

    def _join_final_reductions(self) -> None:
        """A sum or mean of `per_rank` rows is joined too, unless it goes back into rows or into state."""
        used_alone: set[Variable] = set()
        for operation in reversed(self.operations):
            into_rows = any(v in used_alone or self.splits.get(v) for v in flatten(operation.outputs))
            if into_rows or operation.op is collective.all_gather or operation.updates_state:
                used_alone.update(flatten(operation.inputs))
            elif operation in self._per_rank_reductions:
                self.joins[operation] = self._per_rank_reductions[operation]


def _of_batch(splits: Iterable[Split]) -> bool:
    return any(not split.per_rank for split in splits)


def _fed_splits(feeds: list[Variable]) -> dict[Variable, Splits]:
    """The axis of each feed that holds the batch.

    If any feed has a -1, feeds of a fixed shape are taken to be the same on all ranks, such as class weights.
    """
    open_ended = {
        feed: {0 if feed.lod_level else feed.shape.index(-1): Split()}
        for feed in feeds
        if feed.lod_level or -1 in feed.shape
    }
    if any(-1 in feed.shape for feed in feeds):
        return open_ended
    return {feed: {0: Split()} for feed in feeds if product(feed.dims).size != 1} | open_ended
