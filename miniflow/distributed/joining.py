"""Builds a loss again, with the collectives that make it the loss of the joined batch."""

from typing import Any

from miniflow.core.dims import product
from miniflow.core.dtypes import NUMBERS
from miniflow.core.program import Operation, Slots, flatten
from miniflow.core.variable import Variable, grad_var_name
from miniflow.distributed.sharding import PADDED_AXIS, Sharding
from miniflow.ops.activations import clip
from miniflow.ops.axes import cast
from miniflow.ops.basic import assign_like, fill_constant, fill_like, reshape
from miniflow.ops.collective import c_allreduce_mean, c_allreduce_sum, c_padding
from miniflow.ops.concat import concat
from miniflow.ops.reductions import reduce_sum


class Joined:
    """Copies of the operations that follow a join. The originals stay, for fetches and test clones.

    A join is a collective that turns an op's result on one shard into its result on all ranks' batches.
    The caller must remove the originals in `replaced`, since they and their copies update the same state.
    """

    def __init__(self, sharding: Sharding, operations: list[Operation]) -> None:
        self.sharding = sharding
        self.variables: dict[Variable, Variable] = {}
        self._copies: dict[Operation | None, Operation] = {}
        self.replaced: list[Operation] = []
        for operation in operations:
            if self._follows_a_copy(operation):
                self._copies[operation] = self._copy(operation)
                if operation.updates_state:
                    self.replaced.append(operation)
            local = self._copies.get(operation, operation)
            for output, value in zip(flatten(operation.outputs), flatten(local.outputs), strict=True):
                if (joined := self._join(operation, local, output, value)) is not output:
                    self.variables[output] = joined

    def loss(self, loss: Variable) -> Variable:
        """The loss of the joined batch, which is the same on all ranks."""
        value = self.variables.get(loss, loss)
        if loss not in self.sharding.splits or product(loss.dims).size not in (1, None):
            return value
        if self.sharding.splits[loss]:  # backward differentiates the sum of its elements
            return c_allreduce_sum(reduce_sum(value))
        return c_allreduce_mean(value, fill_constant([], 1))

    def _follows_a_copy(self, operation: Operation) -> bool:
        """Whether it reads a joined value, differentiates a copy, or must update some state after one."""
        moved = {v.updates for earlier in self.replaced for v in flatten(earlier.outputs)} - {None}
        return (
            operation.forward in self._copies
            or not self.variables.keys().isdisjoint(flatten(operation.inputs))
            or not moved.isdisjoint(v.updates for v in flatten(operation.outputs))
        )

    def _copy(self, operation: Operation) -> Operation:
        """Append the same op on the joined inputs. A grad op's copy differentiates its forward op's copy."""
        op: Any = operation.op
        inputs: Slots = {
            slot: [self.variables.get(v, v) for v in flatten({slot: held})]
            for slot, held in operation.inputs.items()
        }
        if not operation.forward:
            return op.append(inputs, operation.attrs)
        forward = self._copies.get(operation.forward, operation.forward)
        read = forward.inputs | forward.outputs
        arriving = {grad_var_name(slot): output for slot, output in forward.outputs.items()}
        inputs = {s: assign_like(v[0], arriving[s]) if s in arriving else read[s] for s, v in inputs.items()}
        return op.append(
            forward, inputs, [s for s in forward.inputs if grad_var_name(s) in operation.outputs]
        )

    def _join(self, operation: Operation, local: Operation, output: Variable, value: Variable) -> Variable:
        """One output of an operation on the joined batch, from its `value` in the `local` operation."""
        match self.sharding.joins.get(operation):
            case "sum" if not (operation.forward and output in self.sharding.splits):
                return c_allreduce_sum(value)
            case "mean":
                return c_allreduce_mean(value, local.inputs["X"])
            case "rescale":
                return value * cast(_share_of_divisor(local.forward or local), value.dtype)
            case "pad" if value is flatten(local.outputs)[0]:
                return _padded(value, PADDED_AXIS[local.type], local.inputs.get("PadValue"))
        return value


def _share_of_divisor(operation: Operation) -> Variable:
    """This rank's part of the elements that a mean, or a loss with `normalize`, divides by."""
    if "Label" in operation.inputs:
        counted = operation.inputs["Label"] != operation.attrs["ignore_index"]
    else:
        counted = fill_like(operation.inputs["X"], 1)
    count = reduce_sum(cast(counted, "float64"))
    return count / clip(c_allreduce_sum(count), min=1)


def _padded(x: Variable, axis: int, pad_value: Variable | None) -> Variable:
    """Lengthen an axis to that of the rank where it is longest."""
    padding = c_padding(x, axis)
    if pad_value is not None:
        row = reshape(pad_value, [] if product(pad_value.dims).size == 1 else [1, 1, *x.shape[2:]])
        dtype = x.dtype if x.dtype in NUMBERS else "int64"
        padding = cast(cast(padding, dtype) + cast(row, dtype), x.dtype)
    return concat([x, padding], axis)
