"""Rewrites a run's operations for a rank that holds only its share of some tables.

A program is written for whole tables, so that it is the same on any number of ranks. In each plan, lookups
are replaced by exchanges of rows, and updates are applied to this rank's share alone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from miniflow import jit
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.inference import Inference
from miniflow.core.program import Operation, Program, Slots, flatten, listed, map_slots
from miniflow.core.scope import Scope
from miniflow.core.shares import Shard, Share
from miniflow.core.variable import Parameter, Variable
from miniflow.distributed import mixing
from miniflow.distributed.exchange import Exchange
from miniflow.distributed.splits import Split, Trace
from miniflow.distributed.world import world
from miniflow.jit.context import Declared
from miniflow.ops.basic import add_n, assign_like
from miniflow.ops.clipping import squared_l2_norm
from miniflow.ops.collective import c_allreduce_sum, c_average_gradients, c_sync_state
from miniflow.ops.indexing import take
from miniflow.ops.lookup import gather, lookup_table
from miniflow.ops.reductions import reduce_sum


def shards_of(program: Program, scope: Scope) -> dict[Variable, Shard]:
    """The tables that are sharded in a run: the scope holds only a share, or the program trains them so."""
    divided = () if program.for_test else program.sharded
    if not (divided or scope.shares):
        return {}
    ranks, shards = world(), dict[Variable, Shard]()
    for name, share in scope.shares.items():
        if (share.rank, share.ranks) != (ranks.rank, ranks.size):
            raise InvalidError(
                f"the scope has the share of {name!r} that belongs to rank {share.rank} of {share.ranks}, "
                f"but this is rank {ranks.rank} of {ranks.size}; have all ranks call mf.save, and load that"
            )
    if scope.shares:
        scope.arrange_for(program)
    for parameter in program.parameters:
        held = scope.shares.get(parameter.name)
        if held and (held.height,) != parameter.shape[:1]:
            raise InvalidError(f"{parameter!r} is in the scope as a sharded table of {held.height} rows")
        if held or (parameter in divided and ranks.size > 1):
            shards[parameter] = Shard(parameter, held or Share(ranks.rank, ranks.size, parameter.shape[0]))
    return shards


def check_uses(program: Program, tables: Iterable[Parameter], targets: list[Variable]) -> None:
    """Raise while the program is built if it needs all rows of a table that will be sharded."""
    shards: dict[Variable, Shard] = {table: Shard(table, Share(0, 1, table.shape[0])) for table in tables}
    OnShares(program, shards, [])(program.needed(targets)[0])


def _table_and_ids(operation: Operation) -> tuple[Variable, Variable] | None:
    """The table and the ids, if the operation is one that picks rows by id."""
    inputs = operation.inputs
    if operation.op is lookup_table:
        return inputs["W"], inputs["Ids"]
    takes_rows = operation.op is take and operation.attrs["axis"] % inputs["X"].ndim == 0
    return (inputs["X"], inputs["Index"]) if takes_rows or operation.op is gather else None


def _with_kernel(
    operation: Operation, declare: Callable[[jit.Context], None], inputs: Slots, outputs: Slots
) -> Operation:
    return replace(operation, inputs=inputs, outputs=outputs, kernel=Declared(declare, portable=True))


class OnShares:
    """Rewrites one plan's operations. It raises for any use that would need a whole table on one rank."""

    def __init__(
        self, program: Program, shards: Mapping[Variable, Shard], fetches: Sequence[Variable]
    ) -> None:
        self.program, self.shards, self.fetches, self.ranks = program, shards, fetches, world()
        # Tables, their gradients and their updates have a row for each id. `local` maps each to the variable
        # that holds this rank's rows of it, and `tables` maps each to its table.
        self.local: dict[Variable, Variable] = dict(shards)
        self.tables: dict[Variable, Variable] = {table: table for table in shards}
        self.lookups: dict[Operation, tuple[Variable, Variable]] = {}  # each one's table and ids
        # For the op that averages a table's gradient: the grad ops of the lookups that make up that gradient.
        self.gradients: dict[Operation, list[Operation]] = {}
        self.rounds: dict[Operation, object] = {}  # lookups with the same value here share an exchange
        self.exchanges: dict[object, Exchange] = {}
        self.done: set[Operation] = set()
        self.rewritten: list[Operation] = []
        self.is_collective = False

    def __call__(self, operations: list[Operation]) -> list[Operation]:
        for operation in operations:
            if (picks := _table_and_ids(operation)) and picks[0] in self.shards:
                self.lookups[operation] = picks
            elif operation.op is c_average_gradients:
                self._find_gradients(operation)
        self._find_rounds()
        self._add(operations)
        for fetch in self.fetches:
            if fetch in self.tables:
                self._refuse(fetch, fetch, "a fetch")
        self.is_collective = any(not self.local.keys().isdisjoint(flatten(op.inputs)) for op in operations)
        if self.is_collective:
            self.rewritten.append(_with_kernel(self.rewritten[-1], self._close, {}, {}))
        return self.rewritten

    def _close(self, ctx: jit.Context) -> None:
        """A last roll call before the commit, so that a failure anywhere in the step reaches all ranks."""
        ctx.call(self.ranks.meet, "end a step on sharded tables", writes=[])

    def _find_gradients(self, average: Operation) -> None:
        """If `average` takes a sum of lookups' gradients, note their grad ops. One exchange replaces all."""
        pending, found, sums = [*average.inputs["X"]], [], []
        while pending and len(average.inputs["X"]) == 1:
            operation = pending.pop().producer
            if operation and operation.forward in self.lookups:
                found.append(operation)
            elif operation and operation.op in (add_n, assign_like):
                sums.append(operation)
                pending += listed(operation.inputs["X"])
            else:
                return
        if found:
            self.gradients[average], table = found, self.lookups[found[0].forward][0]
            self.done.update(found, sums)
            self.tables |= {v: table for operation in found + sums for v in flatten(operation.outputs)}

    def _find_rounds(self) -> None:
        """Group each table's lookups into rounds, each of which is one exchange.

        Ids that are computed from looked-up rows need a later round. Lookups without a gradient need a round
        of their own, since a lazy optimizer must not update their rows.
        """
        depths: dict[Operation, int] = {}
        for lookup, (table, ids) in self.lookups.items():
            earlier = (depths[op] + 1 for op in self.program.needed([ids])[0] if op in depths)
            depths[lookup] = max(earlier, default=0)
            averages = [op for op, grads in self.gradients.items() if any(g.forward is lookup for g in grads)]
            self.rounds[lookup] = table.name, depths[lookup], *averages

    def _add(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation in self.done:
                continue
            self.done.add(operation)
            divided = [variable for variable in flatten(operation.inputs) if variable in self.tables]
            if operation in self.lookups:
                self._look_up(operation)
            elif operation in self.gradients:
                self._return_gradients(operation)
            elif operation.forward in self.lookups:
                self._refuse(self.lookups[operation.forward][0], operation, "this gradient")
            elif not divided:
                self.rewritten.append(operation)
            elif operation.op is c_sync_state:
                whole = tuple(x for x in operation.inputs["X"] if x not in self.shards)
                self.rewritten.append(replace(operation, inputs={"X": whole}))
            elif operation.role == "optimize" and all(variable in self.local for variable in divided):
                self._update(operation, divided)
            else:
                self._refuse(divided[0], operation)

    def _look_up(self, lookup: Operation) -> None:
        """At the first lookup of a round, compute the ids of all its lookups and fetch their rows."""
        if (key := self.rounds[lookup]) not in self.exchanges:
            members = {op: self.lookups[op][1] for op, other in self.rounds.items() if other == key}
            self._add(self.program.needed(members.values())[0])
            shard = self.shards[self.lookups[lookup][0]]
            self.exchanges[key] = exchange = Exchange(self.ranks, shard)
            for member, ids in members.items():
                if ids in self.tables:
                    self._refuse(ids, member)
                self.rewritten.append(_with_kernel(member, partial(exchange.check, member), {"Ids": ids}, {}))
            self.rewritten.append(_with_kernel(lookup, exchange.fetch, {"Table": shard}, {}))
        self.rewritten.append(
            _with_kernel(lookup, partial(self.exchanges[key].pick, lookup), {}, lookup.outputs)
        )

    def _return_gradients(self, average: Operation) -> None:
        lookups: list[Operation] = [grad.forward for grad in self.gradients[average]]  # type: ignore[misc]

        def declare(ctx: jit.Context) -> None:
            by_round = defaultdict(list)
            for lookup, gradient in zip(lookups, ctx.inputs("X"), strict=True):
                by_round[self.rounds[lookup]].append((lookup, gradient))
            returned = [self.exchanges[key].return_gradients(ctx, own) for key, own in by_round.items()]
            parts = tuple(part for rows in returned for part in rows.parts)
            unique = tuple(ids for rows in returned for ids in rows.without_repeats)
            ctx.set_sparse(ctx.output("Out"), jit.SparseRows(parts, without_repeats=unique))

        arriving = tuple(grad.inputs["Out@GRAD"] for grad in self.gradients[average])
        out = self._divide(average.outputs["Out"], self.lookups[lookups[0]][0])
        self.rewritten.append(_with_kernel(average, declare, {"X": arriving}, {"Out": out}))

    def _update(self, operation: Operation, divided: list[Variable]) -> None:
        """Run an optimizer's op on the share. It must treat each row separately, or sum over all rows.

        The rows are traced through the op as the examples of a batch would be.
        """
        table = self.tables[divided[0]]
        try:
            trace = Trace(operation, {variable: {0: Split()} for variable in divided}, tied=True)
        except MiniflowError:
            self._refuse(table, operation)
        outputs = {variable: trace.output_splits(variable) for variable in flatten(operation.outputs)}
        kept = {variable: 0 for variable, splits in outputs.items() if splits == {0: Split()}}
        inputs = map_slots(lambda variable: self.local.get(variable, variable), operation.inputs)
        if operation.op in (squared_l2_norm, reduce_sum) and not any(outputs.values()):
            part, inference = operation.outputs["Out"].like(), Inference("c_allreduce_sum")
            self.rewritten.append(replace(operation, inputs=inputs, outputs={"Out": part}))
            self.rewritten.append(Operation(c_allreduce_sum, {"X": part}, operation.outputs, {}, inference))
            return
        others = [variable for variable in outputs if variable not in kept]  # such as Adam's powers
        mixes = not kept or any(outputs[variable] or not variable.updates for variable in others)
        if mixes or trace.ties_batch_to_fixed_rows() or mixing.find(trace, kept):
            self._refuse(table, operation)
        for variable in kept:
            self._divide(variable, table)
        results = map_slots(lambda variable: self.local.get(variable, variable), operation.outputs)
        self.rewritten.append(replace(operation, inputs=inputs, outputs=results))

    def _divide(self, variable: Variable, table: Variable) -> Variable:
        """Make the variable that holds this rank's rows of a value with a row for each of a table's."""
        self.local[variable] = local = variable.like(rows=self.shards[table].rows)
        local.name, local.updates = variable.name, variable.updates and self.local[variable.updates]
        self.tables[variable] = table
        return local

    def _refuse(self, variable: Variable, place: object, what: str = "this op") -> NoReturn:
        raise InvalidError(
            f"{self.tables[variable].name!r} is sharded, so no rank has all the rows that {what} needs. A "
            "sharded table can be read by lookup_table, gather or table[ids], before any loop, and "
            "trained by data_parallel. For any other use, have all ranks call mf.save, and load that file"
        ).at(place)
