"""`data_parallel`: an optimizer that trains one model on all ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from miniflow.backward import append_backward
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.program import Operation, Program, append_op, current_program, flatten
from miniflow.core.variable import Parameter, Variable
from miniflow.distributed.joining import Joined
from miniflow.distributed.sharding import Sharding, operations_for, refuse
from miniflow.distributed.tables import check_uses
from miniflow.distributed.world import mpi_world
from miniflow.ops.collective import c_sync_state, per_rank
from miniflow.optimizer import Optimizer, Pairs


def data_parallel(optimizer: Optimizer, sharded: Sequence[Variable | str] = ()) -> "DataParallel":
    """An optimizer whose `minimize` trains one model across all ranks, each feeding its share of a batch.

    Of the tables in `sharded`, and of their optimizer state, each rank holds only a share of the rows.
    """
    if not isinstance(optimizer, Optimizer):
        raise WrongTypeError(f"expected an optimizer, such as SGD(0.1), but got {optimizer!r}")
    if isinstance(sharded, str) or not isinstance(sharded, Sequence):
        raise WrongTypeError(
            f'sharded takes a list of tables or names, such as ["table"], but got {sharded!r}'
        )
    mpi_world()
    return DataParallel(optimizer, tuple(sharded))


@dataclass(eq=False)
class DataParallel:
    optimizer: Optimizer
    sharded: Sequence[Variable | str] = ()
    loss: Variable | None = None  # `minimize` sets it to the loss of the joined batch, which can be fetched

    def minimize(self, loss: Variable, parameters: Sequence[Variable | str] | None = None) -> Pairs:
        """Returns (parameter, gradient) pairs, with the gradients of the joined batch."""
        program = current_program(loss, self.optimizer.learning_rate)
        with program.building("optimize"):
            loss = program.var(loss)
            tables = program.sharded | {_table(program, table) for table in self.sharded}
            state = _updates([op for op in program.operations if op.role == "forward"])
            rates = [rate] if isinstance(rate := self.optimizer.learning_rate, Variable) else []
            sharding = Sharding(program, [loss, *state, *rates])
            _check_same_on_all_ranks(program, state, rates, sharding)
            copies = Joined(sharding, operations_for(program, [loss, *state]))
            joined = copies.loss(loss)
            pairs = _averaged(program, append_backward(joined, parameters), tables)
            self.optimizer.apply_gradients(pairs)
            sharded = _with_their_state(program, tables)
            check_uses(program, sharded, [joined, *_updates(program.operations)])
            average = pairs[0][1].producer
            assert average
            # Every rank then runs the sync and the loss's collectives, whatever it fetches.
            average.inputs["After"] = _sync_first(program), joined
        for operation in copies.replaced:
            program.remove(operation)
            for output in flatten(operation.outputs):
                copies.variables[output].named(output.name)
        self.loss, program.sharded = joined, sharded
        return pairs


def _table(program: Program, given: Variable | str) -> Parameter:
    table = program.var(given).original
    if not isinstance(table, Parameter) or not table.dims or table.shape[0] < 2:
        raise InvalidError(f"only a parameter of two or more rows can be sharded, but got {table!r}")
    return table


def _with_their_state(program: Program, tables: Collection[Parameter]) -> frozenset[Parameter]:
    """The tables, and the optimizer state that has a row for each of their rows."""
    return frozenset(
        parameter
        for parameter in program.parameters
        for table in tables
        if f"{parameter.name}@".startswith(f"{table.name}@") and parameter.shape[:1] == table.shape[:1]
    )


def _updates(operations: list[Operation]) -> list[Variable]:
    return [v for operation in operations if operation.updates_state for v in flatten(operation.outputs)]


def _check_same_on_all_ranks(
    program: Program, state: list[Variable], rates: list[Variable], sharding: Sharding
) -> None:
    """Raise where a rate or a new value of state would come from this rank's share alone."""
    read = {*rates, *(v for operation in program.operations for v in flatten(operation.inputs))}
    for variable in state + rates:
        needed = operations_for(program, [variable])
        local = variable in sharding.splits and not any(operation.op is per_rank for operation in needed)
        # An update that needs a join is replaced by a new op, but its readers would still read the old one.
        if local or (variable in read and not sharding.joins.keys().isdisjoint(needed)):
            refuse(variable.producer or variable, "this computes state or a learning rate from the batch")


def _averaged(program: Program, pairs: Pairs, tables: Collection[Parameter]) -> Pairs:
    """Replace each gradient by its mean over the ranks, under the same name.

    One op averages all gradients of a dtype, but each sharded table's gradient gets an op of its own.
    """
    means: dict[Variable, Variable] = {}
    shared = [grad for param, grad in pairs if param not in tables]
    buckets = [
        [grad for grad in shared if grad.dtype == dtype] for dtype in sorted({g.dtype for g in shared})
    ]
    for grads in [[grad] for param, grad in pairs if param in tables] + buckets:
        means.update(zip(grads, flatten(append_op("c_average_gradients", {"X": grads})), strict=True))
    for grad, mean in means.items():
        name = grad.name
        grad.named(program.unique_name(f"{name}.local"))
        mean.named(name)
    return [(param, means[grad]) for param, grad in pairs]


def _sync_first(program: Program) -> Variable:
    """Open each step with a sync of all its state, which is known only now that the updates are appended."""
    reached = program.needed(_updates(program.operations))[1]
    done = c_sync_state([p for p in program.parameters if p in reached])
    program.operations.insert(0, program.operations.pop())
    return done
