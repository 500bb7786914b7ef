"""The pass that recomputes cheap, wide values where they are used, instead of storing and loading them."""

from collections import defaultdict

from miniflow.compiler.fusion import same_domain
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Group, Launch, Node, commits, ungrouped
from miniflow.core.dims import product
from miniflow.jit.language import In, Out
from miniflow.jit.tensor import Storage

MAX_RECIPE = 8  # launches that may be repeated for one value
MAX_SNAPSHOT = 2**16  # elements of state that the commit may copy in order to recompute from them


def recompute(graph: Graph) -> Graph:
    recomputer = Recomputer(graph)
    return graph.with_nodes(recomputer.rewritten(n) if isinstance(n, Group) else n for n in graph.nodes)


def _is_shallow(launch: Launch) -> bool:
    """Whether it is a product that costs less than storing its result and loading it again."""
    if launch.kind != "block" or not (launch.cost and launch.cost.size):
        return False
    return launch.cost.size <= 3 * sum(o.tensor.width.size or 0 for o in launch.operands if o.role is Out)


class Recomputer:
    def __init__(self, graph: Graph) -> None:
        self.sizes = graph.sizes
        self.writers: dict[Storage, list[Node]] = defaultdict(list)
        self.read_by_python: set[Storage] = set()  # these must be stored in any case
        self.read_across: set[Storage] = set()  # and so must these, as a launch needs more than its own rows
        self.order: dict[Node, int] = {}
        self.in_commit = False  # whether the group that is being rewritten writes state
        for node in ungrouped(graph.nodes):
            self.order[node] = len(self.order)
            for storage in node.writes:
                self.writers[storage].append(node)
            if isinstance(node, Launch):
                self.read_across.update(o.storage for o in node.operands if o.role.part != "own")
            else:
                self.read_by_python.update(node.reads)
        self.repeatable = {
            node for node in self.order if isinstance(node, Launch) and self.is_repeatable(node)
        }

    def rewritten(self, original: Group) -> Group:
        """`here` maps each value that is at hand in the current phase to the storage that holds it."""
        group, rewritten = Group([*original.launches]), list[Launch]()
        self.in_commit = commits(original)
        for phase in original.phases():
            # A group that works on blocks keeps its values in cache, so it makes each of them only once.
            if not (rewritten and original.has_blocks):
                made = original.launches if original.has_blocks else phase
                here = {storage: storage for launch in made for storage in launch.writes}
            for launch in phase:
                for operand in launch.operands if launch.kind in ("row", "block") else ():
                    if operand.role is In and operand.wide and operand.storage not in here:
                        for source in self.recipe(operand.storage, group, here):
                            here |= {
                                storage: Storage(storage.dims, storage.dtype) for storage in source.writes
                            }
                            rewritten.append(source.with_storages(here))
                            group.launches.insert(0, rewritten[-1])  # it may bring the group a LoD
                rewritten.append(launch.with_storages(here))
        return Group(rewritten, loop=original.loop)

    def recipe(self, storage: Storage, group: Group, here: dict[Storage, Storage]) -> list[Launch]:
        """The launches that make a value again, if they load no more wide rows than loading it would."""
        recipe: list[Launch] = []
        loaded: set[Storage] = set()
        budget = MAX_RECIPE

        def visit(storage: Storage) -> None:
            nonlocal budget
            launch = self.source(storage, group) if budget else None
            if not launch:
                loaded.add(storage)
            elif launch not in recipe:
                budget -= 1
                for operand in launch.operands:
                    wide = operand.wide or operand.tensor.width.size is None
                    if operand.role is In and wide and operand.storage not in here:
                        visit(operand.storage)
                recipe.append(launch)

        visit(storage)
        with_lod = [launch.rows for launch in recipe if launch.needs_lod]
        one_lod = all(self.sizes.lods.same(rows, with_lod[0]) for rows in with_lod)
        return recipe if len(loaded) <= 1 and budget and one_lod else []

    def source(self, storage: Storage, group: Group) -> Launch | None:
        """The launch that made a value, if this group can repeat it cheaply and safely."""
        if storage.kind != "temporary" or storage in self.read_by_python or not self.writers[storage]:
            return None
        launch = self.writers[storage][0]
        if not (
            isinstance(launch, Launch)
            and launch in self.repeatable
            and same_domain(group, launch, self.sizes)
        ):
            return None
        if launch.kind == "block" and not group.has_blocks:
            return None
        if launch.needs_lod and group.items == "ids":
            keys = group.launches[-1].order[0]
            if not self.sizes.lods.same(keys.rows, launch.rows):
                return None
        if self.in_commit and launch.body.effects.can_fail:
            return None
        return launch if all(self.unchanged(read, launch, group) for read in launch.reads) else None

    def is_repeatable(self, launch: Launch) -> bool:
        """Whether a launch is cheap, and makes rows that stand in for those of all its outputs."""
        if launch.when or not (launch.body.effects.cheap if launch.kind == "row" else _is_shallow(launch)):
            return False
        return all(
            o.role is Out and len(self.writers[o.storage]) == 1 and o.storage not in self.read_across
            for o in launch.operands
            if o.role.writes
        )

    def unchanged(self, read: Storage, launch: Launch, group: Group) -> bool:
        """Whether the group can see an input as the launch did: as it is, or in a snapshot of state."""
        writers = self.writers[read]
        if read.kind != "state":
            return all(self.order[writer] < self.order[launch] for writer in writers)
        if not (writers and self.in_commit):
            return True
        # An operation gets no snapshot of the state that it updates itself.
        own = read in group.writes or any(
            getattr(writer, "operation", None) is launch.operation for writer in writers
        )
        return not own and (product(read.dims).size or 0) <= MAX_SNAPSHOT
