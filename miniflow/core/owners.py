"""Whose optimizer state a scope holds.

Optimizers use the same names, such as `table@moment1` and `table@step`, so a name does not say whether a
value may be continued. Its owner does. Owners are read off a program's ops, so a loaded program has them too.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from miniflow.core.program import Operation, Program, flatten
from miniflow.core.variable import Parameter, Variable

# The attributes of an update that give its moments their meaning. `decoupled` tells AdamW from Adam.
_DEFINING = re.compile(r"beta\d*|mu|momentum|decoupled")


@dataclass(frozen=True)
class Owner:
    """An optimizer's kind with its betas or momentum, or a schedule; and the parameters that it trains."""

    kind: str
    trains: tuple[str, ...]

    def overlaps(self, other: "Owner") -> bool:
        return self.kind == other.kind and not set(self.trains).isdisjoint(other.trains)


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _updated(operation: Operation) -> Iterator[Parameter]:
    return (v.updates for v in flatten(operation.outputs) if isinstance(v.updates, Parameter))


def _is_state(parameter: Parameter) -> bool:
    return not parameter.trainable and "@" in parameter.name


def owners_in(program: Program) -> dict[str, Owner]:
    """The owner of each moment and step counter that the program updates."""
    owners = {}
    operations = [operation for operation in program.operations if operation.role == "optimize"]
    for index, operation in enumerate(operations):
        for state in filter(_is_state, _updated(operation)):
            first, _, suffix = state.name.rpartition("@")
            if operation.type == "increment":
                later = operations[index + 1 :]
                updates = _dependents(state, later)
                kind = f"schedule {_digest(_schedule(state, later))}"
            else:
                updates = [operation]
                settings = [f"{k}={v}" for k, v in sorted(operation.attrs.items()) if _DEFINING.fullmatch(k)]
                kind = " ".join([operation.type, re.sub(r"_\d+$", "", suffix), *settings])
            trains = {p.name for update in updates for p in _updated(update) if not _is_state(p)}
            owners[state.name] = Owner(kind, tuple(sorted(trains or {first})))
    return owners


def _dependents(source: Variable, operations: Sequence[Operation]) -> list[Operation]:
    reached, found = {source}, []
    for operation in operations:
        if not reached.isdisjoint(flatten(operation.inputs)):
            found.append(operation)
            reached.update(flatten(operation.outputs))
    return found


def _schedule(counter: Variable, later: Sequence[Operation]) -> list[object]:
    """The ops that make a rate of a counter, without the names of their variables.

    They follow its `increment`, and end where the rate is cast to the parameters' dtypes.
    """
    built = list(takewhile(lambda operation: not operation.updates_state, later))
    casts = [operation for operation in _dependents(counter, built) if operation.type == "cast"]
    last = casts[-1].inputs["X"].producer if casts else None
    numbers: dict[Variable, int] = {counter: 0}
    described: list[object] = []
    for operation in built[: built.index(last) + 1] if last in built else ():
        described.append(
            (operation.type, operation.given_attrs, [*map(numbers.get, flatten(operation.inputs))])
        )
        for output in flatten(operation.outputs):
            numbers[output] = len(numbers)
    return described


def hand_over(
    held: Mapping[str, Owner], wanted: Mapping[str, Owner], stored: Collection[str]
) -> tuple[dict[str, str], dict[str, Owner]]:
    """Give each wanted name its owner's value, and set aside what others have there.

    Returns where each value that stays in use or moves comes from, by its new name; and the new owners.
    A wanted name without a source starts anew.
    """
    sources = {
        name: name
        for name, owner in wanted.items()
        if name in stored and held.get(name, owner).overlaps(owner)  # a value without an owner is anyone's
    }
    for name, owner in wanted.items():
        if name not in sources:
            found = [key for key, other in held.items() if key in stored and other.overlaps(owner)]
            # Where one optimizer is split into groups of parameters, each group gets a copy of its counter.
            rivals = {key for other, key in sources.items() if key in found and wanted[other].overlaps(owner)}
            if free := [key for key in found if key not in rivals]:
                sources[name] = max(free, key=lambda key: key.rpartition("#")[0] == name)
    used = set(sources.values())
    for name in wanted:
        if name in stored and name not in used:
            sources[f"{name}#{_digest(held[name].kind)}"] = name
    owners = {name: owner for name, owner in held.items() if name not in used and name not in wanted}
    owners |= {name: held[source] for name, source in sources.items() if source in held}
    return sources, _claimed(owners, wanted)


def _claimed(owners: Mapping[str, Owner], wanted: Mapping[str, Owner]) -> dict[str, Owner]:
    """Each parameter now goes with the counter that trains it. A frozen one stays with its last counter."""
    counters = {name: owner for name, owner in wanted.items() if owner.kind.startswith("schedule ")}
    result = {**owners, **wanted}
    for name, owner in owners.items():
        if rivals := [counter for counter, other in counters.items() if other.kind == owner.kind]:
            trains = set(owner.trains)
            for rival in rivals:
                if rival.rpartition("@")[0] != name.rpartition("@")[0]:  # `_1` counts on beside the first
                    trains -= set(wanted[rival].trains)
            trains.update(wanted[name].trains if name in wanted else ())
            result[name] = Owner(owner.kind, tuple(sorted(trains)))
    return result
