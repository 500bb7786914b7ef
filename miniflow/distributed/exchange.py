"""The kernels of a sharded table's lookups: distinct ids go to their owners, rows come back, and gradients
take the same way again. CUDA tensors pass through the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from miniflow import jit
from miniflow.core.device import Device, to_host
from miniflow.core.dims import Dim, as_dim, product
from miniflow.core.dtypes import Array
from miniflow.core.program import Operation
from miniflow.core.shares import Shard, Share
from miniflow.core.unnamed import given_name
from miniflow.distributed import world
from miniflow.distributed.distinct import distinct_by_owner
from miniflow.distributed.sums import Terms, summed, with_spare_rows
from miniflow.distributed.world import Parts, RankError, World
from miniflow.jit import In, Out, Shared, row
from miniflow.jit.standard import check_ids, copy_row


@jit.per_row
def pick_rows(numbers: Shared, table: Shared, out: Out, ids: In, padding_idx: int) -> None:
    copy_row(table, numbers[row()], numbers, out, ids is not None and ids[0] == padding_idx)


def _size_at(sizes: Array, index: int) -> int:
    return sizes[index]


def check_one_table(ranks: World, purpose: str, name: str, share: Share) -> None:
    """Meet the other ranks, and raise unless all hold shares of one table."""
    purpose = f"{purpose} the sharded table {name!r} of {share.height} rows"
    if len(set(ranks.meet(purpose, share.source, world.JOIN_SECONDS))) > 1:
        raise RankError(
            f"the ranks' shares of {name!r} come from different tables; all ranks must load the same file, "
            "or assign the same whole table"
        )


@dataclass
class _Lookup:
    """What one lookup's gradient needs from its forward part."""

    ids: jit.Tensor
    padding_idx: int
    numbers: jit.Tensor = field(init=False)  # each id's place among the fetched rows

    @property
    def padding(self) -> tuple[jit.Tensor | None, int]:
        return self.ids if self.padding_idx >= 0 else None, self.padding_idx


class Exchange:
    """One round of ids and rows, which serves several lookups of a table. Its methods are their kernels.

    The fetched rows start with this rank's own, which do not travel.
    """

    def __init__(self, ranks: World, shard: Shard) -> None:
        self.ranks, self.shard, self.name = ranks, shard, given_name(shard.name)
        self.width = product(shard.dims[1:])
        self.lookups: dict[Operation, _Lookup] = {}
        # Set by each run: where each rank's rows lie among those fetched, and among those served to others.
        self.fetched_parts = self.served_parts = Parts([], [])

    def check(self, lookup: Operation, ctx: jit.Context) -> None:
        dims = lookup.outputs["Out"].dims
        count = product(dims[: len(dims) - self.shard.ndim + 1])
        ids = ctx.temporary([count, 1], "int64")
        check_ids(ctx.input("Ids").reshape(count, 1), self.shard.share.height, ids)
        self.lookups[lookup] = _Lookup(ids, lookup.attrs.get("padding_idx", -1))

    def fetch(self, ctx: jit.Context) -> None:
        lookups = self.lookups.values()
        wanted, ends, numbers = distinct_by_owner(ctx, [lookup.ids for lookup in lookups], self.shard.share)
        for lookup, own_numbers in zip(lookups, numbers, strict=True):
            lookup.numbers = own_numbers
        sizes = ctx.temporary([3], "int64")
        ctx.call(self._ask, ctx.device, wanted, ends, sizes, writes=[sizes])
        own, fetched, served = (Dim.computed(_size_at, sizes, as_dim(index)) for index in range(3))
        self.own_ids, self.served_ids = wanted.reshape(own), ctx.temporary([served], "int64")
        # With as much room as their gradients, the fetched rows leave those memory that is in the cache.
        self.room = with_spare_rows(fetched, numbers)
        ctx.call(self._note_asked, ctx.device, self.served_ids, self.room, writes=[self.served_ids])
        table = ctx.input("Table").reshape(self.shard.rows, self.width)
        self.rows = ctx.temporary([self.room, self.width], table.dtype).reshape(fetched, self.width)
        outgoing = ctx.temporary([served, self.width], table.dtype)
        pick_rows(self.served_ids, table, outgoing, None, 0)
        pick_rows(self.own_ids, table, self.rows.reshape(own, self.width), None, 0)
        ctx.call(self._serve, ctx.device, outgoing, self.rows, writes=[self.rows])

    def pick(self, operation: Operation, ctx: jit.Context) -> None:
        lookup = self.lookups[operation]
        out = ctx.output("Out").reshape(lookup.ids.rows, self.width)
        pick_rows(lookup.numbers, self.rows, out, *lookup.padding)

    def return_gradients(
        self, ctx: jit.Context, gradients: Sequence[tuple[Operation, jit.Tensor]]
    ) -> list[tuple[jit.Tensor, jit.Tensor]]:
        """Sum these lookups' gradients by id. Returns the (ids, rows) of their mean that this rank owns."""
        terms = []
        for operation, gradient in gradients:
            lookup = self.lookups[operation]
            terms.append(
                Terms(gradient.reshape(lookup.ids.rows, self.width), lookup.numbers, *lookup.padding)
            )
        ctx.call(lambda: None, writes=[])  # no wave crosses it, so the sums can take the rows' memory
        sums = summed(ctx, terms, self.rows.rows, self.room, 1 / self.ranks.size)
        incoming = ctx.temporary([self.served_ids.rows, self.width], sums.dtype)
        ctx.call(self._return, ctx.device, sums, incoming, writes=[incoming])
        return [(self.own_ids, sums.reshape(self.own_ids.rows, self.width)), (self.served_ids, incoming)]

    def _ask(self, device: Device, wanted: Array, ends: Array, sizes: Array) -> None:
        """Tell each rank which rows this one wants of it. `sizes` counts those own, fetched and served."""
        check_one_table(self.ranks, "look up, as all ranks must,", self.name, self.shard.share)
        rank, bounds = self.ranks.rank, [0, *ends.tolist()]
        turns = [(owner - rank) % self.ranks.size for owner in range(self.ranks.size)]
        counts = [bounds[turn + 1] - bounds[turn] if turn else 0 for turn in turns]
        self.fetched_parts = Parts(counts, [bounds[turn] for turn in turns])
        self.served_parts = Parts.in_turn(self.ranks.swap_counts(counts))
        self.asked = np.empty(sum(self.served_parts.counts), np.int64)
        self.ranks.all_to_all(to_host(wanted), self.fetched_parts, self.asked, self.served_parts)
        sizes[...] = device.place(np.array([bounds[1], bounds[-1], len(self.asked)]))

    def _note_asked(self, device: Device, served: Array, room: int) -> None:
        """Taking `room` has it bound by now, so the fetched rows have memory when the own ones go in."""
        served[...] = device.place(self.asked)

    def _serve(self, device: Device, outgoing: Array, rows: Array) -> None:
        self._swap("serve rows", device, outgoing, self.served_parts, rows, self.fetched_parts)

    def _return(self, device: Device, sums: Array, incoming: Array) -> None:
        self._swap("return gradients", device, sums, self.fetched_parts, incoming, self.served_parts)

    def _swap(
        self, purpose: str, device: Device, source: Array, sent: Parts, target: Array, got: Parts
    ) -> None:
        self.ranks.meet(f"{purpose} of a sharded table")
        host = to_host(target)
        self.ranks.all_to_all(to_host(source), sent, host, got)
        if host is not target:
            target[...] = device.place(host)
