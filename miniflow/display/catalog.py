"""Describes the layers and the registered ops, for `miniflow ops` and for docs/ops.md."""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from miniflow import distributed, layers
from miniflow.core.dtypes import DTYPES, FLOATS
from miniflow.core.errors import not_found
from miniflow.core.op import Op
from miniflow.core.registry import registry

_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}

_PREFACE = """\
# Layers and ops

This page is generated: `python -m miniflow ops --markdown > docs/ops.md` writes it again.
`miniflow ops` prints the table of kernels, and `miniflow ops cos_sim` one entry.

`L` is `miniflow.layers`. Most layers are one op of the same name. A composite is built from ops, and may own
parameters. An op that no function calls directly is shown as `mf.append_op(type, inputs, attrs)`, with its
required arguments. That form suits every op, and returns a variable for each output slot.

The table gives the dtypes that each device has kernels for."""


def _ops() -> list[Op]:
    registry.load_plugins()
    return [op for _, op in sorted(registry.ops.items())]


def _dtypes(type: str, device: str) -> str:
    """The dtypes of an op's kernels on a device, and any libraries beside the plain one."""
    libraries = {dtype: registry.libraries((type, device, dtype)) for dtype in DTYPES}
    others = sorted({name for names in libraries.values() for name in names} - {"plain"})
    found = " ".join(dtype for dtype in DTYPES if libraries[dtype]) or "-"
    return found + (f" (+ {', '.join(others)})" if others else "")


def _gradient(op: Op) -> str:
    if not op.maker:
        return "none"
    own = any(
        registry.libraries((op.grad.type, device, dtype)) for device in registry.devices for dtype in FLOATS
    )
    return op.grad.type if own else "from other ops"


def _row(op: Op) -> list[str]:
    return [op.type, *(_dtypes(op.type, device) for device in registry.devices), _gradient(op)]


def _number(bound: float) -> str:
    is_large_power = isinstance(bound, int) and abs(bound) > 2**16 and bound.bit_count() == 1
    return f"{'-' * (bound < 0)}2**{int(bound).bit_length() - 1}" if is_large_power else str(bound)


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        rules = [rule for note in arguments[1:] for rule in getattr(note, "metadata", [note])]
        bounds = [
            f"{sign} {_number(getattr(r, k))}" for r in rules for k, sign in _BOUNDS.items() if hasattr(r, k)
        ]
        return f"{_type_name(arguments[0])} {' and '.join(bounds)}".strip()
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (Union, types.UnionType):
        return " or ".join(map(_type_name, arguments))
    if origin in (Sequence, list):
        return f"list of {_type_name(arguments[0])}"
    plain = isinstance(annotation, type)
    return "None" if annotation is type(None) else annotation.__name__ if plain else str(annotation)


def _functions() -> dict[str, tuple[str, Callable[..., Any]]]:
    """What users call to build a graph, by name: (how they spell its module, the function)."""
    found = {name: ("mf.distributed", f) for name, f in vars(distributed).items() if isinstance(f, Op)}
    return found | {name: ("L", f) for name, f in vars(layers).items() if callable(f) and name[0] != "_"}


def _call(name: str, function: Callable[..., Any]) -> str:
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def _call_by_slot(op: Op) -> str:
    inputs = [f'"{name}": {slot.parameter}' for name, slot in op.slots.items() if not slot.optional]
    attrs = [f'"{name}": {name}' for name, (_, default) in op.attributes.items() if default is ...]
    arguments = [f"{{{', '.join(items)}}}" for items in ([inputs, attrs] if attrs else [inputs])]
    return f'mf.append_op("{op.type}", {", ".join(arguments)})'


def _calls(name: str) -> list[tuple[str, str]]:
    """Each way to call this name, with its description. A composite may share the name of an op."""
    module, function = _functions().get(name, ("", None))
    op, calls = registry.ops.get(name), []
    if function:
        calls.append((_call(f"{module}.{name}", function), inspect.getdoc(function) or ""))
    if op and op is not function:
        calls.append((_call_by_slot(op), inspect.getdoc(op.infer) or ""))
    return calls


def _facts(op: Op) -> list[tuple[str, str]]:
    inputs = [
        name + " (a list)" * slot.is_list + " (optional)" * slot.optional for name, slot in op.slots.items()
    ]
    facts = [("inputs", ", ".join(inputs) or "none"), ("outputs", ", ".join(op.outputs))]
    for name, (annotation, default) in op.attributes.items():
        needed = "required" if default is ... else f"default {default!r}"
        facts.append((f"attribute {name}", f"{_type_name(annotation)}; {needed}"))
    blocked = f"; none for {', '.join(op.no_grad)}" if op.maker and op.no_grad else ""
    return [*facts, ("gradient", _gradient(op) + blocked)]


def _aligned(rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table() -> str:
    """Every op, by device and dtype."""
    return _aligned([["op", *registry.devices, "gradient"], *map(_row, _ops())])


def describe(name: str) -> str:
    """How to call a layer or an op; and an op's slots, attributes, gradient and kernels."""
    known = [*_functions(), *(op.type for op in _ops())]
    name = name if name in known else name.removesuffix("_grad")  # a grad op is described with its op
    if name not in known:
        raise not_found("layer or op", name, known)
    parts = [part for call in _calls(name) for part in call]
    if op := registry.ops.get(name):
        parts.append(
            _aligned([*_facts(op), *((device, _dtypes(op.type, device)) for device in registry.devices)])
        )
    return "\n\n".join(filter(None, parts))


def markdown() -> str:
    """The reference page. It leaves out plugins' ops."""
    ops = {op.type: op for op in _ops() if op.built_in}
    names = sorted({*ops, *_functions()})
    rows = [["name", *registry.devices, "gradient"], ["---"] * (len(registry.devices) + 2)]
    for name in names:
        cells = (
            _row(ops[name])[1:] if name in ops else ["composite"] * len(registry.devices) + ["from other ops"]
        )
        rows.append([f"[{name}](#{name})", *cells])
    parts = [_PREFACE, "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    for name in names:
        parts.append(f"## {name}")
        for call, description in _calls(name):
            parts += [f"`{call}`", description]
        if name in ops:
            parts.append("\n".join(f"- {topic}: {fact}" for topic, fact in _facts(ops[name])))
    return "\n\n".join(filter(None, parts))
