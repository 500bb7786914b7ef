"""Which optimizer or schedule each value of optimizer state belongs to.

All optimizers use the same names, such as `table@moment1` and `table@step`, so a name does not say whether a
program may resume from a value. The scope therefore records an owner for each. Owners are derived from a
program's ops, so a loaded program has them too.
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
    """The ops that compute a learning rate from a step counter, without the names of their variables.

    They follow the counter's `increment`, and end where the rate is cast to the parameters' dtypes.
    """
    built = list(takewhile(lambda operation: not operation.updates_state, later))
    casts = [operation for operation in _dependents(counter, built) if operation.type == "cast"]
    last = casts[-1].inputs["X"].producer if casts else None
    numbers: dict[Variable, int] = {counter: 0}
    described: list[object] = []
    for operation in built[: built.index(last) + 1] if last in built else ():
        inputs = [numbers.get(variable) for variable in flatten(operation.inputs)]
        described.append((operation.type, operation.given_attrs, inputs))
        for output in flatten(operation.outputs):
            numbers[output] = len(numbers)
    return described


def hand_over(
    held: Mapping[str, Owner], wanted: Mapping[str, Owner], stored: Collection[str]
) -> tuple[dict[str, str], dict[str, Owner]]:
    """Plan how a scope's optimizer state is renamed for a program.

    `held` has the scope's owners, `wanted` the program's, and `stored` the names that have a value. Each
    wanted name gets the value that its owner left. Another owner's value there moves to `<name>#<owner>`.

    Returns a map from new names to old ones, and the owners under the new names. A wanted name that is not
    in the map starts from its initializer.
    """
    sources = {
        name: name
        for name, owner in wanted.items()
        if name in stored and held.get(name, owner).overlaps(owner)  # a value without an owner is anyone's
    }
    with_values = {name: owner for name, owner in held.items() if name in stored}
    for name, owner in wanted.items():
        if name not in sources:
            found = [key for key, other in with_values.items() if other.overlaps(owner)]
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
    """The owners, with each parameter listed under the counter that now trains it, or that last did."""
    counters = {name: owner for name, owner in wanted.items() if owner.kind.startswith("schedule ")}
    result = {**owners, **wanted}
    for name, owner in owners.items():
        if rivals := [counter for counter, other in counters.items() if other.kind == owner.kind]:
            trains = set(owner.trains)
            for rival in rivals:
                if rival.rpartition("@")[0] != name.rpartition("@")[0]:  # else it is `@step_1` beside `@step`
                    trains -= set(wanted[rival].trains)
            trains.update(wanted[name].trains if name in wanted else ())
            result[name] = Owner(owner.kind, tuple(sorted(trains)))
    return result
