"""The gradient of a scan: ordinary backward on its step, run as a scan the other way.

The backward step reads the forward step's rows from the `Saved` outputs. Ragged values, of which every step
has a whole set, it computes again. So memory is linear in the number of rows.
"""

from miniflow.backward import gradients
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.program import Operation, flatten
from miniflow.core.variable import Variable
from miniflow.loops.lifting import Lifting
from miniflow.loops.tracing import OpenStep
from miniflow.ops.basic import add_n, assign_like, fill_like
from miniflow.ops.loops import scan, scan_inputs, with_rows_of
from miniflow.ops.sequence import sequence_pool


class _Reopened(OpenStep):
    """The step of a scan that has run: all of its rows are known, the states' too."""

    def __init__(self, operation: Operation) -> None:
        super().__init__()
        body, inputs = operation.attrs["step"], scan_inputs(operation.inputs, operation.attrs)
        values = self.call(body, inputs)
        remaining = iter([(values[name], *given) for name, given in zip(body.inputs, inputs, strict=True)])
        slots = {
            s: [next(remaining) for _ in operation.inputs.get(s, ())] for s in ("Init", "X", "Outer", "Seed")
        }
        self.by_slot = {slot: [inner for inner, *_ in held] for slot, held in slots.items()}
        self.stacked = {inner: outer for inner, outer, _ in slots["X"]}
        self.outer = {inner: (outer, depth) for inner, outer, depth in slots["Outer"]}
        self.seeds = {inner: outer for inner, outer, _ in slots["Seed"]}
        count = len(slots["Init"])
        self.results = {f"Final{i}": values[name] for i, name in enumerate(body.results[:count])}
        self.results |= {f"Out{i}": values[name] for i, name in enumerate(body.results[count:])}
        for slot, saved in operation.inference.side_outputs.items():
            self.results[slot] = value = values[slot.removeprefix("Saved.")]
            self.stacked[value] = saved


@scan.grad_maker
def _(g: GradContext) -> Grads:
    if g.attr("backward") or any(depth != 0 for depth in g.attr("init_depths")):
        raise InvalidError("this op has no gradient; gradients of gradients are not supported")
    step = _Reopened(g.operation)
    states = {f"Final{i}": v for i, v in enumerate(step.by_slot["Init"]) if v.dtype in FLOATS}
    arriving = {slot: step.add_state(g.grad(slot)) for slot in states}
    arriving |= {slot: step.add_rows(grad) for slot, grad in g.arrived.items() if slot not in states}
    inputs = [v for slot in ("X", "Outer") if g.wants(slot) for v in step.by_slot[slot] if v.dtype in FLOATS]
    with step.program:
        wrt = [*states.values(), *inputs]
        found = gradients([step.results[slot] for slot in arriving], wrt, [*arriving.values()])
        grads = dict(zip(wrt, found, strict=True))
        inputs = [v for v in inputs if not _is_zero(grads[v])]  # such as an X that only gives the LoD
        next_states = [assign_like(grads[state], arriving[slot]) for slot, state in states.items()]

    # An outer value's gradient is a sum over the steps. Those of its terms that cannot be lifted add up in a
    # state of their own.
    lifting, lifted, summed = Lifting(step, g.attr("reverse"), backward=True), {}, []
    for v in inputs:
        terms = [grads[v]] if step.stacks(v) else _terms(grads[v])
        lifted[v] = [t for t in terms if step.stacks(t) or t in lifting.totals or t in lifting.constant]
        if rest := [term for term in terms if term not in set(lifted[v])]:
            outer, depth = step.outer[v]
            total = step.add_state(fill_like(outer, 0), depth)
            with step.program:
                next_states.append(assign_like(add_n([total, *rest]), total))
            summed.append(v)
    finals, results = lifting.build(next_states, [term for terms in lifted.values() for term in terms])

    outside = dict(zip([*states.values(), *summed], finals, strict=True))
    remaining = iter(results)
    for v in inputs:
        terms = [next(remaining) for _ in lifted[v]] + ([outside[v]] if v in outside else [])
        outside[v] = add_n(terms) if len(terms) > 1 else terms[0]
        if v in step.outer and step.stacks(v):
            along = g.input("X")[0]
            outside[v] = sequence_pool(with_rows_of(outside[v], along), "sum")
    return {slot: [*map(outside.get, step.by_slot[slot])] for slot in g.wanted}


def _is_zero(gradient: Variable) -> bool:
    producer = gradient.producer
    return bool(producer and producer.op is fill_like and producer.attrs["value"] == 0)


def _terms(gradient: Variable) -> list[Variable]:
    """What backward added up to get it."""
    if (producer := gradient.producer) and producer.op in (add_n, assign_like):
        return [term for x in flatten({"X": producer.inputs["X"]}) for term in _terms(x)]
    return [gradient]
