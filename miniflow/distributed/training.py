"""`data_parallel`: an optimizer that trains one model on all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from miniflow.backward import append_backward
from miniflow.core.dims import product
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.program import Operation, Program, append_op, current_program, flatten
from miniflow.core.variable import Variable
from miniflow.distributed.world import mpi_world
from miniflow.ops.collective import c_allreduce_mean, c_allreduce_sum, c_sync_state
from miniflow.ops.reductions import listed_axes
from miniflow.optimizer import Optimizer, Pairs

_UNJOINED = ("reduce_max", "squared_l2_norm", "matmul")  # ops that can reduce over the batch


def data_parallel(optimizer: Optimizer) -> "DataParallel":
    """An optimizer whose `minimize` trains one model across all ranks, each feeding its share of a batch."""
    if not isinstance(optimizer, Optimizer):
        raise WrongTypeError(f"expected an optimizer, such as SGD(0.1), but got {optimizer!r}")
    mpi_world()
    return DataParallel(optimizer)


@dataclass(eq=False)
class DataParallel:
    optimizer: Optimizer
    loss: Variable | None = None  # to fetch, after `minimize`: the loss of the joined batch

    def minimize(self, loss: Variable, parameters: Sequence[Variable | str] | None = None) -> Pairs:
        """Returns (parameter, gradient) pairs, with the gradients of the joined batch."""
        program = current_program(loss)
        with program.building("optimize"):
            joined = _on_joined_batch(program, program.var(loss))
            pairs = _averaged(program, append_backward(joined, parameters))
            self.optimizer.apply_gradients(pairs)
            average = pairs[0][1].producer
            assert average
            average.inputs["After"] = _sync_first(program), joined
        self.loss = joined
        return pairs


def _on_joined_batch(program: Program, loss: Variable) -> Variable:
    """The loss again, with each of its sums and means over the batch taken over all ranks' batches."""
    operations, reached = program.needed([loss])
    # Beside feeds of any size, those of a fixed size are settings, such as class weights.
    feeds = [feed for feed in program.feeds if feed in reached and product(feed.dims).size != 1]
    sharded = {feed for feed in feeds if not _fixed(feed)} or set(feeds)
    reductions = set()
    for operation in operations:
        if not sharded.isdisjoint(flatten(operation.inputs)):
            if _reduces_rows(operation):
                reductions.add(operation)
            else:
                sharded.update(flatten(operation.outputs))

    _refuse_local_statistics(operations, sharded, reductions)

    # Only the loss's tail is built again: what follows the last values that have a row for each example.
    tail = {loss}
    for operation in reversed(operations):
        outputs = flatten(operation.outputs)
        if operation not in reductions and not tail.isdisjoint(outputs) and all(map(_fixed, outputs)):
            tail.update(flatten(operation.inputs))
    joined: dict[Variable, Variable] = {}
    for operation in operations:
        outputs = flatten(operation.outputs)
        if tail.isdisjoint(outputs) or not all(map(_fixed, outputs)):
            continue
        if operation in reductions:
            (out,), batch = outputs, operation.inputs["X"]
            joined[out] = (
                c_allreduce_sum(out) if operation.type == "reduce_sum" else c_allreduce_mean(out, batch)
            )
        elif not operation.forward and not joined.keys().isdisjoint(flatten(operation.inputs)):
            inputs = {
                slot: [joined.get(variable, variable) for variable in flatten({slot: held})]
                for slot, held in operation.inputs.items()
            }
            joined.update(
                zip(outputs, flatten(append_op(operation.type, inputs, operation.attrs)), strict=True)
            )
    return joined.get(loss, loss)


def _refuse_local_statistics(
    operations: list[Operation], sharded: set[Variable], reductions: set[Operation]
) -> None:
    """Raise where the loss uses a statistic of the batch that would cover only this rank's share."""
    statistics: set[Variable] = set()
    for operation in operations:
        inputs, outputs = flatten(operation.inputs), flatten(operation.outputs)
        follows, fixed = not statistics.isdisjoint(inputs), all(map(_fixed, outputs))
        on_rows = any(variable in sharded and not _fixed(variable) for variable in inputs)
        if (follows and not fixed) or (fixed and on_rows and operation.type in _UNJOINED):
            raise InvalidError(
                "ranks can join only the sums and means that end a loss, but this uses a statistic of the "
                "batch in another way, so each rank would see only its own share"
            ).at(operation)
        if follows or operation in reductions:
            statistics.update(outputs)


def _fixed(variable: Variable) -> bool:
    return -1 not in variable.shape


def _reduces_rows(operation: Operation) -> bool:
    if operation.type not in ("mean", "reduce_mean", "reduce_sum") or not _fixed(operation.outputs["Out"]):
        return False
    axes, count = operation.attrs.get("dim"), len(operation.inputs["X"].dims)
    return count > 0 and (axes is None or 0 in [axis % count for axis in listed_axes(axes, count)])


def _averaged(program: Program, pairs: Pairs) -> Pairs:
    """The gradients' means over the ranks, which take over their names."""
    means: dict[Variable, Variable] = {}
    for dtype in sorted({grad.dtype for _, grad in pairs}):
        grads = [grad for _, grad in pairs if grad.dtype == dtype]
        means.update(zip(grads, flatten(append_op("c_average_gradients", {"X": grads})), strict=True))
    for grad, mean in means.items():
        name = grad.name
        grad.named(program.unique_name(f"{name}.local"))
        mean.named(name)
    return [(param, means[grad]) for param, grad in pairs]


def _sync_first(program: Program) -> Variable:
    """Open each step with a sync of all its state, which is known only now that the updates are appended."""
    updates = [v for op in program.operations if op.updates_state for v in flatten(op.outputs)]
    reached = program.needed(updates)[1]
    done = c_sync_state([p for p in program.parameters if p in reached])
    program.operations.insert(0, program.operations.pop())
    return done
