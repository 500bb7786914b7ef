"""`evaluate`: a graph function, run once on arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import CompileError, InvalidError, WrongTypeError
from miniflow.core.leaves import data
from miniflow.core.program import Program, flatten
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.runtime.executor import Executor


def evaluate(function: Callable[..., Any], *values: Any, device: str = "cpu", **attrs: Any) -> Any:
    """Run a graph function on arrays: `evaluate(L.cos_sim, x, y)`. Returns a LoDTensor, or a tuple of them.

    Lists of floats take the float type of the arrays beside them, or else float32; so do lists of integers
    if the function refuses those. Strings, None and keywords go to the function as they are.
    The function is called more than once, to find the sizes that its compiled code need not depend on.
    """
    tensors = {i: LoDTensor(value) for i, value in enumerate(values) if not isinstance(value, str | None)}
    typed = {i for i in tensors if hasattr(values[i], "dtype")}
    real = "float64" if any(tensors[i].dtype == "float64" for i in typed) else "float32"

    def dtype_of(i: int, integers: str) -> str:
        own = tensors[i].dtype
        if own.name == "bool" or (i in typed and own.name in DTYPES):
            return own.name
        return real if own.kind == "f" else "int64" if i in typed else integers

    def build(integers: str, free_axes: int = 0) -> tuple[Program, Any]:
        """Lists of integers get the dtype `integers`. The sizes of the first `free_axes` axes stay open."""
        arguments = list(values)
        with Program() as program:
            for i, tensor in tensors.items():
                shape = [-1 if axis < free_axes and n != 1 else n for axis, n in enumerate(tensor.shape)]
                arguments[i] = data(f"argument {i + 1}", shape, dtype_of(i, integers), len(tensor.lod))
            outputs = function(*arguments, **attrs)
        if isinstance(outputs, Mapping) or not isinstance(outputs, Variable | Iterable | None):
            raise InvalidError(
                f"the function must return a variable or a tuple of them, not {type(outputs).__name__}"
            )
        return program, outputs

    def run(program: Program, outputs: Any) -> Any:
        feed = {f"argument {i + 1}": tensor for i, tensor in tensors.items()}
        results = Executor(device).run(program, feed, outputs)
        return results[0] if isinstance(outputs, Variable) else tuple(results)

    try:
        exact = build(integers := "int64")
    except WrongTypeError:
        exact = build(integers := real)
    if exact[0].parameters:  # their initial values may depend on the sizes
        return run(*exact)
    # Code for open sizes serves later calls with other shapes. Try to leave all open, and then only the rows.
    rank = max([1, *(len(tensor.shape) for tensor in tensors.values())])
    for free_axes in dict.fromkeys([rank, 1]):
        general = None
        with suppress(Exception):  # the function needs those sizes, as a layer needs its input's width
            general = build(integers, free_axes)
        if general and list(_outline(general[0])) == list(_outline(exact[0])):
            with suppress(CompileError):  # a kernel needs them
                return run(*general)
    return run(*exact)


def _outline(program: Program) -> Iterator[object]:
    """All of a program but its sizes. It differs if the function has read a size and used it."""
    numbers = {variable: number for number, variable in enumerate(program.variables)}
    for operation in program.operations:
        outputs = [(len(v.dims), v.dtype, v.lod_level) for v in flatten(operation.outputs)]
        yield (
            operation.type,
            repr(dict(operation.attrs)),
            [numbers[v] for v in flatten(operation.inputs)],
            outputs,
        )
