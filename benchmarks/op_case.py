"""A case for one op: its output, and the gradients that a fed cotangent gives.

The inputs are a dict that includes "cotangent". A function takes its library (for miniflow, `layers`)
and then the inputs that it needs, by name. Each side's own autodiff derives the backward pass.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks.case import COMPILED, COPY, JAX, MINIFLOW, TORCH, Case, Form, Side
from benchmarks.data import Ragged, rows, to_jax, to_miniflow, to_torch
from benchmarks.measures import Step

Function = Callable[..., Any]
Inputs = Mapping[str, Any]


def op_case(
    name: str,
    inputs: Callable[[], Inputs],
    device: str,
    *,
    wrt: Sequence[str],
    miniflow: Function,
    torch: Mapping[str, Function],
    jax: Mapping[str, Function],
    compiled: Mapping[str, Function] | None = None,
    variants: Mapping[Side, Mapping[str, Any]] | None = None,
) -> Case:
    """`compiled` defaults to `torch`. `variants` are more miniflow columns, with their executor's options.

    With nothing in `wrt`, the case is the forward pass alone and needs no cotangent.
    """
    forms: dict[Side, dict[str, Form]] = {
        side: {"op": partial(in_miniflow, miniflow, wrt, options)}
        for side, options in {MINIFLOW: {}, **(variants or {})}.items()
    }
    for side, build, functions in (
        (TORCH, in_torch, torch),
        (COMPILED, _compiled, torch if compiled is None else compiled),
        (JAX, in_jax, jax),
    ):
        if functions:
            forms[side] = {label: partial(build, function, wrt) for label, function in functions.items()}
    if device != "cpu":
        forms[COPY] = {"copy": partial(_copy, miniflow, wrt)}
    return Case(name, inputs, forms)


def _needs(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _fed(function: Function, wrt: Sequence[str]) -> list[str]:
    return ["cotangent", *_needs(function)] if wrt else _needs(function)


def in_miniflow(function: Function, wrt: Sequence[str], options: Inputs, inputs: Inputs, device: str) -> Step:
    import miniflow as mf

    def declare(name: str) -> mf.Variable:
        array = rows(inputs[name])
        shape = [-1, *array.shape[1:]] if array.ndim else []
        return mf.data(name, shape, array.dtype, lod_level=int(isinstance(inputs[name], Ragged)))

    with mf.Program() as program:
        variables = {name: declare(name) for name in _needs(function)}
        out = function(mf.layers, **variables)
        leaves = [variables[name] for name in wrt]
        fetches = [out, *mf.gradients([out], leaves, [declare("cotangent")])] if wrt else [out]
    feed = {name: to_miniflow(inputs[name], device) for name in _fed(function, wrt)}
    return partial(mf.Executor(device, **options).run, program, feed, fetches)


def in_torch(function: Function, wrt: Sequence[str], inputs: Inputs, device: str) -> Step:
    import torch

    tensors = {name: to_torch(inputs[name], device) for name in _needs(function)}
    if not wrt:
        return lambda: [function(torch, **tensors)]
    leaves, cotangent = (
        [tensors[name].requires_grad_() for name in wrt],
        to_torch(inputs["cotangent"], device),
    )

    def step() -> Sequence[Any]:
        out = function(torch, **tensors)
        return out, *torch.autograd.grad(out, leaves, cotangent)

    return step


def _both_passes(library: Any, vjp: Function, function: Function, wrt: Sequence[str]) -> Function:
    """Forward and backward as one function, so that a compiler can fuse across them."""
    if not wrt:
        return lambda *values: [function(library, *values)]
    names = _needs(function)

    def both(cotangent: Any, *values: Any) -> Sequence[Any]:
        given = dict(zip(names, values, strict=True))

        def forward(*leaves: Any) -> Any:
            return function(library, **{**given, **dict(zip(wrt, leaves, strict=True))})

        out, pull_back = vjp(forward, *[given[name] for name in wrt])
        return out, *pull_back(cotangent)

    return both


def _compiled(function: Function, wrt: Sequence[str], inputs: Inputs, device: str) -> Step:
    import torch

    torch.compiler.reset()  # or each call would first try the guards of earlier cases
    both = torch.compile(_both_passes(torch, torch.func.vjp, function, wrt), fullgraph=True, dynamic=False)
    return partial(both, *[to_torch(inputs[name], device) for name in _fed(function, wrt)])


def in_jax(function: Function, wrt: Sequence[str], inputs: Inputs, device: str) -> Step:
    import jax

    both = jax.jit(_both_passes(jax, jax.vjp, function, wrt))
    arrays = [to_jax(inputs[name]) for name in _fed(function, wrt)]

    def step() -> Sequence[Any]:
        results = both(*arrays)
        results[-1].block_until_ready()  # one executable's results become ready together
        return results

    return step


def _copy(function: Function, wrt: Sequence[str], inputs: Inputs, device: str) -> Step:
    """The ceiling: a copy that moves as many bytes as reading each input and writing each result once."""
    import cupy

    traffic = sum(
        rows(inputs[name]).nbytes for name in [*_fed(function, wrt), *wrt, *["cotangent"] * bool(wrt)]
    )
    source, target = (cupy.zeros(traffic // 2, cupy.uint8) for _ in range(2))  # each of them aligned

    def step() -> Sequence[Any]:
        target.data.copy_from_device_async(source.data, source.nbytes)
        return ()

    return step
