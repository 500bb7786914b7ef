"""Reverse-mode differentiation: appends each operation's grad ops, last operation first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from miniflow.core.dims import product
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.grad import GradContext, differentiable_inputs
from miniflow.core.program import Operation, Program, current_program, flatten, listed
from miniflow.core.variable import Variable, grad_var_name, same_type
from miniflow.ops.basic import add_n, assign_like, fill_like

Variables = Variable | Sequence[Variable]


def gradients(
    targets: Variables,
    inputs: Variables,
    target_gradients: Variable | Sequence[Variable | None] | None = None,
) -> list[Variable]:
    """The gradient of the targets' sum for each input; zeros for one that they do not depend on.

    `target_gradients` weights each target's elements, and defaults to ones.
    """
    program = current_program(*_as_list(targets), *_as_list(inputs), *_as_list(target_gradients))
    wrt, targets = _float_variables(program, inputs), _float_variables(program, targets)
    for variable in wrt:
        if variable.weak_float and any(target.dtype == "float64" for target in targets):
            raise InvalidError(
                f"{variable!r} comes from masks and numbers alone, so float64 ops use a float64 twin in its "
                "place; give it a dtype with `.astype` before you use it"
            )
    with program.building("backward"):
        found = _backward(program, targets, wrt, target_gradients)
        for variable in wrt:
            if variable not in found:
                found[variable] = _named(program, fill_like(variable, 0), variable)
    return [found[variable] for variable in wrt]


def append_backward(
    loss: Variable, parameters: Iterable[Variable | str] | None = None
) -> list[tuple[Variable, Variable]]:
    """Differentiate a loss. Returns (parameter, gradient) for each given or trainable one that it uses."""
    if isinstance(parameters, Iterator):
        parameters = list(parameters)
    program = current_program(loss, *_as_list(parameters))
    (loss,) = _float_variables(program, [loss])
    if product(loss.dims).size not in (1, None):
        raise InvalidError(f"the loss must be one number, but {loss!r} is not; take its mean first")
    chosen = [p for p in program.parameters if p.trainable] if parameters is None else parameters
    wrt = list(dict.fromkeys(_float_variables(program, chosen)))
    with program.building("backward"):
        found = _backward(program, [loss], wrt, None)
    return [(parameter, found[parameter]) for parameter in wrt if parameter in found]


def _as_list(items: object) -> list:
    return list(items) if isinstance(items, list | tuple) else [items]


def _float_variables(program: Program, items: object) -> list[Variable]:
    variables = [program.var(item).original for item in _as_list(items)]
    for variable in variables:
        if variable.dtype not in FLOATS:
            raise WrongTypeError(f"only float variables have gradients, but got {variable!r}")
    return variables


def _backward(
    program: Program, targets: list[Variable], wrt: list[Variable], seeds: object
) -> dict[Variable, Variable]:
    """Append the grad ops. Returns the gradient of each variable in `wrt` that the targets depend on."""
    operations = list(program.operations)
    varying = set(wrt)  # what depends on `wrt`, differentiably
    for operation in operations:
        if any(not varying.isdisjoint(held) for held in differentiable_inputs(operation).values()):
            varying.update(output for output in flatten(operation.outputs) if output.dtype in FLOATS)

    given = [None] * len(targets) if seeds is None else _as_list(seeds)
    if len(given) != len(targets):
        raise InvalidError(
            f"expected a target gradient for each of {len(targets)} targets, but got {len(given)}"
        )
    terms: dict[Variable, list[Variable]] = defaultdict(list)  # a gradient's terms, one from each use
    for target, seed in zip(targets, given, strict=True):
        terms[target].append(fill_like(target, 1) if seed is None else assign_like(seed, target))

    found: dict[Variable, Variable] = {}
    claimed: set[Variable] = set()
    older = {variable for operation in operations for variable in flatten(operation.outputs)}

    def total(variable: Variable) -> Variable:
        """The sum of a variable's terms, as a variable of its own named `<name>@GRAD`."""
        if variable not in found:
            gradient = add_n(terms[variable]) if len(terms[variable]) > 1 else terms[variable][0]
            if gradient in claimed or gradient in older or not gradient.producer:  # it has a name already
                gradient = assign_like(gradient, variable)
            claimed.add(gradient)
            found[variable] = _named(program, gradient, variable)
        return found[variable]

    for operation in reversed(operations):
        arrived = {
            slot: total(output)
            for slot, held in operation.outputs.items()
            for output in listed(held)  # only a grad op has several, and it is refused below
            if output in terms and output in varying
        }
        wanted = [
            slot for slot, held in differentiable_inputs(operation).items() if not varying.isdisjoint(held)
        ]
        if arrived and wanted:
            for variable, gradient in _differentiate(GradContext(operation, arrived, wanted)):
                if variable in varying:
                    terms[variable].append(gradient)
    return {variable: total(variable) for variable in wrt if variable in terms}


def _differentiate(g: GradContext) -> list[tuple[Variable, Variable]]:
    """Run an operation's maker, and check that each gradient fits its variable."""
    operation: Operation = g.operation
    pairs = []
    try:
        maker = getattr(operation.op, "maker", None)
        if not maker:
            fix = (
                "gradients of gradients are not supported"
                if operation.forward
                else "give it a grad_maker, a @jit.kernel to derive one from, or no_grad=True"
            )
            raise InvalidError(f"this op has no gradient; {fix}")
        grads = maker(g)
        for slot in g.wanted:
            if not hasattr(grads, "keys") or slot not in grads:
                raise InvalidError(f"its grad maker gave no gradient for slot {slot}")
            variables = listed(operation.inputs[slot])
            given = [None] * len(variables) if grads[slot] is None else _as_list(grads[slot])
            if len(given) != len(variables):
                raise InvalidError(
                    f"its grad maker gave {len(given)} gradients for the {len(variables)} in slot {slot}"
                )
            for variable, gradient in zip(variables, given, strict=True):
                if gradient is not None:
                    pairs.append((variable, _fitted(gradient, variable, slot)))
    except MiniflowError as error:
        raise error.at(operation) from None
    return pairs


def _fitted(gradient: Variable, variable: Variable, slot: str) -> Variable:
    if same_type(gradient, variable):
        return gradient
    try:
        return assign_like(gradient, variable)
    except MiniflowError as error:
        raise InvalidError(f"its grad maker gave {gradient!r} for {variable!r} in slot {slot}") from error


def _named(program: Program, gradient: Variable, variable: Variable) -> Variable:
    program.rename(gradient, program.unique_name(grad_var_name(variable.name)))
    return gradient
