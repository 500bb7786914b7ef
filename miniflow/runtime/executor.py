"""Executor: runs programs on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from miniflow.core.device import find_device
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import WrongTypeError
from miniflow.core.leaves import data
from miniflow.core.program import Program
from miniflow.core.registry import registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.interop.arrow import columns_of
from miniflow.runtime import forking, profiler
from miniflow.runtime.plan import Plan

MAX_PLANS = 32  # that an executor keeps; the oldest goes first


class Executor:
    """Runs programs on one device, with their state in `scope`.

    `library` prefers that variant of each kernel, where there is one. `fuse=False` runs op by op.
    `check_bounds=True` makes `jit` kernels test every index, to debug one. `check_nan=True` fails a run
    at the first op that outputs a NaN or an infinity.
    """

    def __init__(
        self,
        device: str = "cpu",
        scope: Scope | None = None,
        *,
        library: str = "plain",
        fuse: bool = True,
        check_bounds: bool = False,
        check_nan: bool = False,
    ) -> None:
        if not isinstance(scope, Scope | None):
            raise WrongTypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
        registry.load_plugins()
        self.device = find_device(device)
        self.scope = Scope() if scope is None else scope
        self._options = library, fuse, check_bounds, check_nan
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._make = self.device.entering(partial(Plan, protect_inputs=True))
        self._run = self.device.entering(Plan.run)
        forking.wait_for(self)

    def run(
        self,
        program: Program,
        feed: Any = None,
        fetch_list: Sequence[Variable | str] | None = None,
    ) -> list[LoDTensor]:
        """Compute the fetches and apply the program's updates. A run that fails changes nothing.

        Fetches show the step's own values: a fetched parameter is the one that the step started from.
        """
        if type(feed) is not dict:
            feed = _feed_dict(feed)
        if type(fetch_list) is not list:
            fetch_list = [fetch_list] if isinstance(fetch_list, Variable | str) else list(fetch_list or ())
        scope = self.scope
        with scope.lock:
            try:
                plan = self._plans.get((program, *fetch_list))
            except TypeError:  # unhashable, which planning will explain
                plan = None
            if (
                not plan
                or plan.program_version != program.version
                or plan.registry_version != registry.version
            ):
                plan = self._plan(program, fetch_list)
            if profiler.active:
                return self.device.entering(profiler.run)(plan, feed, scope)
            return self._run(plan, feed, scope)

    def _plan(self, program: Program, fetch_list: Sequence[Variable | str]) -> Plan:
        if not isinstance(program, Program):
            raise WrongTypeError(f"expected a Program to run, but got a {type(program).__name__}")
        fetches = [*map(program.var, fetch_list)]
        plan = self._make(program, fetches, self.device, *self._options)
        self._plans[program, *fetch_list] = plan
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan


def _feed_dict(feed: object) -> dict[str, Any]:
    return {} if feed is None else columns_of(feed, "feed")


def evaluate(function: Callable[..., Any], *values: Any, device: str = "cpu", **attrs: Any) -> Any:
    """Run a graph function on arrays: `evaluate(L.cos_sim, x, y)`. Returns a LoDTensor, or a tuple of them.

    Lists of floats take the float type of the arrays beside them, or else float32; so do lists of integers
    if the function refuses those. Strings, None and keywords go to the function as they are.
    """
    tensors = {i: LoDTensor(value) for i, value in enumerate(values) if not isinstance(value, str | None)}
    typed = {i for i in tensors if hasattr(values[i], "dtype")}
    real = "float64" if any(tensors[i].dtype == "float64" for i in typed) else "float32"

    def build(integers: str) -> tuple[Program, Any]:
        arguments = list(values)
        with Program() as program:
            for i, tensor in tensors.items():
                own = tensor.dtype.name
                dtype = real if tensor.dtype.kind == "f" else "int64" if i in typed else integers
                keeps = own == "bool" or (i in typed and own in DTYPES)
                arguments[i] = data(
                    f"argument {i + 1}", tensor.shape, own if keeps else dtype, len(tensor.lod)
                )
            return program, function(*arguments, **attrs)

    try:
        program, outputs = build("int64")
    except WrongTypeError:
        program, outputs = build(real)
    feed = {f"argument {i + 1}": tensor for i, tensor in tensors.items()}
    results = Executor(device).run(program, feed, outputs)
    return results[0] if isinstance(outputs, Variable) else tuple(results)
