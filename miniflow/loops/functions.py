"""`scan` and `beam_search`, as users call them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.inference import Inference
from miniflow.core.program import current_program
from miniflow.core.subprogram import Subprogram
from miniflow.core.variable import Variable
from miniflow.loops.lifting import Lifting
from miniflow.loops.tracing import TracedStep
from miniflow.ops import loops as ops
from miniflow.ops.basic import assign_like
from miniflow.ops.loops import with_rows_of

Nest = Any  # a variable, None, or a tuple or list of nests


def scan(step: Callable[[Nest, Nest], Any], init: Nest, xs: Nest, reverse: bool = False) -> tuple[Nest, Nest]:
    """Run `state, output = step(state, x)` along every sequence of `xs` at once, as `jax.lax.scan` does.

    Returns the final states, with a row for each sequence, and the outputs, with the LoD of `xs`. Each is a
    variable or a tuple of them. `step` is called once, to build a graph with a row for each sequence. An
    initial state has a row for each sequence, or one for all. See docs/loops.md.
    """
    with Inference("scan").recording():
        _check_function(step)
        inits, inputs = _leaves(init, "init"), _leaves(xs, "xs")
        if not inputs or not all(x.lod_level for x in inputs):
            raise InvalidError(
                f"xs must be variables with a LoD, but got {xs!r}; declare them with lod_level=1"
            )
        program, along, visited = current_program(*inputs, *inits), inputs[0], {x.rows for x in inputs}
        with program:
            inputs = [with_rows_of(program.var(x), along) for x in inputs]
            starts = [with_rows_of(_state(program.var(v), along.lod_level - 1), along, 1) for v in inits]
    traced = TracedStep(program, along.lod_level - 1, visited)
    states, rows = [*map(traced.add_state, starts)], [*map(traced.add_rows, inputs)]

    def call(*given: Variable) -> Any:
        return step(_nested(init, given), _nested(xs, given[len(states) :]))

    returned = traced.trace(call, [*states, *rows])
    with Inference("scan").recording(), program:
        next_states, outputs = _results(traced, returned, init, "this step's output")
        finals, results = Lifting(traced, bool(reverse)).build(next_states, outputs)
        return _nested(init, finals), _nested(returned[1], [with_rows_of(y, along) for y in results])


def beam_search(
    step: Callable[[Nest, Variable], Any],
    init: Nest,
    start_id: int,
    end_id: int,
    beam_size: int,
    max_length: int,
) -> tuple[Variable, Variable]:
    """The likeliest sequences of ids for each source, where `state, log_probabilities = step(state, ids)`.

    Returns the ids, with two LoD levels (source, hypothesis), best first, without `start_id` and with any
    `end_id`; and each hypothesis's summed log-probability, with one level. `max_length` counts `end_id`, and
    hypotheses that it cuts are kept. Outer variables are as in `scan`. See docs/loops.md.
    """
    with Inference("beam_search").recording():
        _check_function(step)
        inits = _leaves(init, "init")
        program = current_program(*inits)
        inits = [_state(program.var(v), v.lod_level) for v in inits]
    traced = TracedStep(program, max((v.lod_level for v in inits), default=0))
    states, ids = [*map(traced.add_state, inits)], traced.input("ids", Variable([1], "int64"), 0)
    returned = traced.trace(lambda *given: step(_nested(init, given), given[-1]), [*states, ids])
    with Inference("beam_search").recording(), program:
        next_states, scores = _results(traced, returned, init, "the log-probabilities")
        if not isinstance(returned[1], Variable):
            raise WrongTypeError(f"the log-probabilities must be one variable, but are {returned[1]!r}")
        # An outer value has exactly one entry for each source, and a state may have one for all.
        counted = [(v, depth) for v, depth in traced.outer.values() if depth is not None]
        counted += sorted(((v, 0) for v in inits), key=lambda given: given[0].rows.size == 1)
        results = [*next_states, *scores]
        inputs = {
            "Init": [with_rows_of(v, *counted[0]) for v in inits],
            "Outer": [variable for variable, _ in traced.outer.values()],
            "Seed": [*traced.seeds.values()],
        }
        attrs = {"start_id": start_id, "end_id": end_id, "beam_size": beam_size, "max_length": max_length}
        body = Subprogram.of(
            [*states, ids, *traced.outer, *traced.seeds], traced.program.needed(results)[0], results
        )
    with program:
        depths = [depth for _, depth in traced.outer.values()]
        outputs = ops.beam_search.append(inputs, attrs | {"step": body, "outer_depths": depths}).outputs
    return outputs["Ids"], outputs["Scores"]


def _check_function(step: object) -> None:
    if not callable(step):
        raise WrongTypeError(f"step must be a function, but is a {type(step).__name__}")


def _state(init: Variable, levels: int) -> Variable:
    if not init.dims or init.lod_level > levels:
        raise InvalidError(f"an initial state needs a row for each sequence, or one row, but got {init!r}")
    return init


def _results(
    traced: TracedStep, returned: Any, init: Nest, second: str
) -> tuple[list[Variable], list[Variable]]:
    """What a step returned, as its own variables: the next states, and the others."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise WrongTypeError(
            f"the step must return a pair, the next state and {second}, but got {returned!r}"
        )
    given = _leaves(returned[0], "the next state")
    if _outline(returned[0]) != _outline(init):
        raise InvalidError(f"the next state must be nested as `init` is, {init!r}, but is {returned[0]!r}")
    next_states = []
    for (state, (start, _)), variable in zip(traced.states.items(), given, strict=True):
        result = traced.result(variable)
        try:
            with traced.program:
                next_states.append(assign_like(result, state))
        except MiniflowError:
            change = f"but the step turns {start!r} into {variable!r}"
            raise InvalidError(f"a state must keep its shape and dtype, {change}") from None
    others = [*map(traced.result, _leaves(returned[1], second))]
    traced.check_sequences_stay_apart([*next_states, *others])
    return next_states, others


def _leaves(nest: Nest, what: str) -> list[Variable]:
    if isinstance(nest, tuple | list):
        return [leaf for part in nest for leaf in _leaves(part, what)]
    if not isinstance(nest, Variable | None):
        raise WrongTypeError(f"{what} must be a variable or a tuple of them, but got a {type(nest).__name__}")
    return [] if nest is None else [nest]


def _outline(nest: Nest) -> object:
    return [*map(_outline, nest)] if isinstance(nest, tuple | list) else nest is None


def _nested(model: Nest, leaves: Iterable[Variable]) -> Nest:
    """The first of these variables, nested as `model` is."""
    remaining: Iterator[Variable] = iter(leaves)
    if not isinstance(model, tuple | list):
        return None if model is None else next(remaining)
    parts: Sequence[Nest] = [_nested(part, remaining) for part in model]
    return getattr(type(model), "_make", type(model))(parts)  # `_make` is a named tuple's
