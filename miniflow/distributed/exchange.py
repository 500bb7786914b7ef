"""The kernels of a sharded table's lookups.

A rank sends its distinct ids to the ranks that own them, and gets their rows back. It later returns one
summed gradient for each row. CUDA tensors pass through the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from miniflow import jit
from miniflow.core.device import Device, to_host
from miniflow.core.dims import Dim, as_dim, product
from miniflow.core.dtypes import Array
from miniflow.core.program import Operation
from miniflow.core.shares import Shard, Share
from miniflow.core.unnamed import given_name
from miniflow.distributed import world
from miniflow.distributed.communicator import Parts, RankError, World
from miniflow.distributed.distinct import distinct_by_owner
from miniflow.distributed.sums import Terms, summed, with_spare_rows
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
    """One lookup's checked ids, which its gradient needs too."""

    ids: jit.Tensor
    padding_idx: int
    numbers: jit.Tensor = field(init=False)  # each id's place among the fetched rows

    @property
    def padding(self) -> tuple[jit.Tensor | None, int]:
        return self.ids if self.padding_idx >= 0 else None, self.padding_idx


class Exchange:
    """One round of ids and rows, which serves several lookups of a table. Its public methods are kernels.

    The "fetched" rows are those that this rank's batch needs. They start with its own, which do not travel.
    The "served" rows are those of its share that the other ranks ask for.
    """

    def __init__(self, ranks: World, shard: Shard) -> None:
        self.ranks, self.shard, self.name = ranks, shard, given_name(shard.name)
        self.width = product(shard.dims[1:])
        self.lookups: dict[Operation, _Lookup] = {}
        # Where each rank's part lies among the fetched rows, and among the served ones. Each run sets them.
        self.fetched_parts = self.served_parts = Parts([], [])

    def check(self, lookup: Operation, ctx: jit.Context) -> None:
        """Check one lookup's ids against the height of the whole table."""
        dims = lookup.outputs["Out"].dims
        count = product(dims[: len(dims) - self.shard.ndim + 1])
        ids = ctx.temporary([count, 1], "int64")
        check_ids(ctx.input("Ids").reshape(count, 1), self.shard.share.height, ids)
        self.lookups[lookup] = _Lookup(ids, lookup.attrs.get("padding_idx", -1))

    def fetch(self, ctx: jit.Context) -> None:
        """Get the rows of all checked ids, and serve the other ranks."""
        lookups = self.lookups.values()
        wanted, ends, numbers = distinct_by_owner(ctx, [lookup.ids for lookup in lookups], self.shard.share)
        for lookup, own_numbers in zip(lookups, numbers, strict=True):
            lookup.numbers = own_numbers
        count = ctx.temporary([1], "int64")
        ctx.call(self._swap_counts, ends, count, writes=[count])
        own, fetched, served = (
            Dim.computed(_size_at, sizes, as_dim(index))
            for sizes, index in [(ends, 0), (ends, self.ranks.size - 1), (count, 0)]
        )
        self.own_ids, self.served_ids = wanted.reshape(own), ctx.temporary([served], "int64")
        ctx.call(self._send_to_owners, "ids", ctx.device, wanted, self.served_ids, writes=[self.served_ids])

        # The rows get as much memory as the sums of their gradients will need. The sums can then reuse that
        # memory while it is still in the cache.
        table = ctx.input("Table").reshape(self.shard.rows, self.width)
        self.room = with_spare_rows(fetched, numbers)
        self.rows = ctx.temporary([self.room, self.width], table.dtype).reshape(fetched, self.width)
        outgoing = ctx.temporary([served, self.width], table.dtype)
        pick_rows(self.served_ids, table, outgoing, None, 0)
        pick_rows(self.own_ids, table, self.rows.reshape(own, self.width), None, 0)
        ctx.call(self._serve_rows, ctx.device, outgoing, self.rows, writes=[self.rows])

    def pick(self, operation: Operation, ctx: jit.Context) -> None:
        """One lookup's result, from the fetched rows."""
        lookup = self.lookups[operation]
        out = ctx.output("Out").reshape(lookup.ids.rows, self.width)
        pick_rows(lookup.numbers, self.rows, out, *lookup.padding)

    def return_gradients(
        self, ctx: jit.Context, gradients: Sequence[tuple[Operation, jit.Tensor]]
    ) -> jit.SparseRows:
        """Sum these lookups' gradients by id, and send the sums to the rows' owners.

        Returns the gradient of this rank's share, averaged over the ranks.
        """
        terms = []
        for operation, gradient in gradients:
            lookup = self.lookups[operation]
            values = gradient.reshape(lookup.ids.rows, self.width)
            terms.append(Terms(values, lookup.numbers, *lookup.padding))
        ctx.barrier()  # the fetched rows are no longer in use after it, so the sums can take their memory
        sums = summed(ctx, terms, self.rows.rows, self.room, 1 / self.ranks.size)
        incoming = ctx.temporary([self.served_ids.rows, self.width], sums.dtype)
        ctx.call(self._send_to_owners, "gradients", ctx.device, sums, incoming, writes=[incoming])
        parts = (self.own_ids, sums.reshape(self.own_ids.rows, self.width)), (self.served_ids, incoming)
        # Each rank asks for an id once, so the served ids repeat only if several ranks ask.
        unique = (self.own_ids,) if self.ranks.size > 2 else (self.own_ids, self.served_ids)
        return jit.SparseRows(parts, without_repeats=unique)

    def _swap_counts(self, ends: Array, served: Array) -> None:
        """Tell each rank how many of its rows this one wants. `served` gets the number wanted of this one."""
        check_one_table(self.ranks, "look up, as all ranks must,", self.name, self.shard.share)
        rank, bounds = self.ranks.rank, [0, *ends.tolist()]
        turns = [(owner - rank) % self.ranks.size for owner in range(self.ranks.size)]
        counts = [bounds[turn + 1] - bounds[turn] if turn else 0 for turn in turns]
        self.fetched_parts = Parts(counts, [bounds[turn] for turn in turns])
        self.served_parts = Parts.in_turn(self.ranks.swap_counts(counts))
        served.fill(sum(self.served_parts.counts))

    def _send_to_owners(self, what: str, device: Device, source: Array, target: Array) -> None:
        self._swap(what, device, source, self.fetched_parts, target, self.served_parts)

    def _serve_rows(self, device: Device, outgoing: Array, rows: Array) -> None:
        self._swap("rows", device, outgoing, self.served_parts, rows, self.fetched_parts)

    def _swap(self, what: str, device: Device, source: Array, sent: Parts, target: Array, got: Parts) -> None:
        self.ranks.meet(f"exchange the {what} of a sharded table")
        host = to_host(target)
        self.ranks.all_to_all(to_host(source), sent, host, got)
        if host is not target:
            target[...] = device.place(host)
