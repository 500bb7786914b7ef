"""Describes the registered ops, for `miniflow ops` and for docs/ops.md."""

import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from miniflow.core.dtypes import DTYPES, FLOATS
from miniflow.core.op import Op
from miniflow.core.registry import DEVICES, registry

_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}

_PREFACE = """\
# Ops

This page is generated: `python -m miniflow ops --markdown > docs/ops.md` writes it again.
`miniflow ops` prints the table, and `miniflow ops cos_sim` one op.

Call an op as `layers.<op>(...)`, or by slot as `mf.append_op("<op>", inputs, attrs)`. The table gives the
dtypes that each device has kernels for. The CUDA kernels have not run on a real GPU."""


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
    own = any(registry.libraries((op.grad.type, device, dtype)) for device in DEVICES for dtype in FLOATS)
    return op.grad.type if own else "from other ops"


def _row(op: Op) -> list[str]:
    return [op.type, *(_dtypes(op.type, device) for device in DEVICES), _gradient(op)]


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


def _signature(op: Op) -> str:
    bare = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
    return f"{op.type}{inspect.Signature(bare)}"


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
    return _aligned([["op", *DEVICES, "gradient"], *map(_row, _ops())])


def describe(type: str) -> str:
    """One op's slots, attributes, gradient and kernels."""
    op = registry.owner(type)
    facts = _aligned([*_facts(op), *((device, _dtypes(op.type, device)) for device in DEVICES)])
    return "\n\n".join(filter(None, [_signature(op), inspect.getdoc(op.infer), facts]))


def markdown() -> str:
    """The reference page. It leaves out plugins' ops."""
    ops = [op for op in _ops() if op.infer.__module__.startswith("miniflow.")]
    rows = [["op", *DEVICES, "gradient"], ["---"] * (len(DEVICES) + 2)]
    rows += [[f"[{op.type}](#{op.type})", *_row(op)[1:]] for op in ops]
    parts = [_PREFACE, "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    for op in ops:
        facts = "\n".join(f"- {name}: {fact}" for name, fact in _facts(op))
        parts += [f"## {op.type}", f"`{_signature(op)}`", inspect.getdoc(op.infer) or "", facts]
    return "\n\n".join(parts)
