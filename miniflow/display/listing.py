"""Shows a program: as a listing, and as a graph for Graphviz."""

from __future__ import annotations

import re
import reprlib
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from miniflow.core.variable import MAX_RANK, Parameter, Variable

if TYPE_CHECKING:
    from miniflow.core.program import Operation, Program
    from miniflow.core.subprogram import Subprogram

# The fill of a role's nodes, and the colour of their lines.
COLOURS = {
    "forward": ("#dbeafe", "#1d4ed8"),
    "backward": ("#ffedd5", "#c2410c"),
    "optimize": ("#dcfce7", "#15803d"),
}


def _name(held: Variable | str | tuple[Variable | str, ...]) -> str:
    if isinstance(held, tuple):
        return f"[{', '.join(map(_name, held))}]"
    name = held if isinstance(held, str) else held.name
    return name if re.fullmatch(r"[\w.@/]+", name) else repr(name)


def _type(variable: Variable) -> str:
    lod = f" lod_level={variable.lod_level}" if variable.lod_level else ""
    return f"{variable.dtype}{list(variable.shape)}{lod}"


def _kind(leaf: Variable) -> str:
    return "data" if not isinstance(leaf, Parameter) else "parameter" if leaf.trainable else "state"


def _shown(value: object) -> str:
    is_long = isinstance(value, tuple) and len(value) > MAX_RANK  # as the values of a constant may be
    return reprlib.repr(value) if is_long else repr(value)


def _attrs(attrs: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_shown(value)}" for name, value in attrs.items()]


def _call(outputs: Iterable[Any], type: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> str:
    arguments = [f"{slot}={_name(held)}" for slot, held in inputs.items()] + _attrs(attrs)
    return f"{', '.join(map(_name, outputs))} = {type}({', '.join(arguments)})"


def _outputs(program: Program) -> dict[Operation | None, list[Variable]]:
    made: dict[Operation | None, list[Variable]] = {}
    for variable in program.variables:
        made.setdefault(variable.producer, []).append(variable)
    for loop in (operation for operation in program.operations if _step(operation.attrs)):
        saved = set(loop.inference.side_outputs.values())  # it offers every value of its step to backward
        saved.difference_update(v for operation in program.operations for v in _inputs(operation))
        made[loop] = [variable for variable in made[loop] if variable not in saved]
    return made


def _inputs(operation: Operation) -> list[Variable]:
    return [v for held in operation.inputs.values() for v in (held if isinstance(held, tuple) else [held])]


def _step(attrs: Mapping[str, Any]) -> Subprogram | None:
    return next((value for value in attrs.values() if hasattr(value, "statements")), None)


def _step_lines(attrs: Mapping[str, Any]) -> list[str]:
    """The step of a loop that has these attributes, as a function."""
    if not (step := _step(attrs)):
        return []
    lines = []
    for statement in step.statements:
        if set(statement.outputs.values()) <= set(step.inputs):  # it only defines a grad op, and never runs
            continue
        lines.append(_call(statement.outputs.values(), statement.type, statement.inputs, statement.attrs))
        lines += _step_lines(statement.attrs)
    lines.append(f"return {', '.join(map(_name, step.results))}")
    return [f"  step({', '.join(map(_name, step.inputs))}):", *(f"    {line}" for line in lines)]


def listing(program: Program) -> str:
    made = _outputs(program)
    lines = [f"Program ({len(program.operations)} ops{', for inference' * program.for_test})"]
    lines += [f"  {_kind(leaf)} {_name(leaf)}: {_type(leaf)}" for leaf in made.get(None, ())]
    for role, operations in groupby(program.operations, lambda operation: operation.role):
        lines.append(f"{role}:")
        for operation in operations:
            outputs = made.get(operation, [])
            call = _call(outputs, operation.type, operation.inputs, operation.given_attrs)
            lines.append(f"  {call}  -> {', '.join(map(_type, outputs))}")
            lines += [f"  {line}" for line in _step_lines(operation.attrs)]
    return "\n".join(lines)


def _label(*lines: str) -> str:
    """A DOT string that shows these lines as they are, whatever they hold."""
    shown = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown)
    return '"' + "\\n".join(escaped) + '"'


def dot(program: Program) -> str:
    """Ops are boxes, coloured by role. A dashed line is a value that a later role keeps alive."""
    made = _outputs(program)
    nodes: dict[object, str] = {n: f"n{i}" for i, n in enumerate([*made.get(None, ()), *program.operations])}
    lines = [
        'graph [fontname="Helvetica", nodesep=0.2, ranksep=0.3]',
        'node [fontname="Helvetica", fontsize=10, shape=box, style="filled,rounded", margin="0.08,0.04"]',
        "edge [arrowsize=0.6]",
    ]
    for leaf in made.get(None, ()):
        fill = "#fef9c3" if isinstance(leaf, Parameter) else "#f1f5f9"
        label = _label(f"{_kind(leaf)} {leaf.name}", _type(leaf))
        lines.append(f'{nodes[leaf]} [label={label}, style=filled, fillcolor="{fill}"]')
    for role, (fill, colour) in COLOURS.items():
        members = []
        for operation in (operation for operation in program.operations if operation.role == role):
            hidden = set(operation.inference.side_outputs.values())
            shown = [v for v in made.get(operation, ()) if v not in hidden]
            names = [v.name for v in shown if not v.name.startswith(operation.type) and role == "forward"]
            step = _step(operation.attrs)
            repeats = [f"| {statement.type} |" for statement in step.statements] if step else []
            attrs = _attrs(operation.given_attrs)
            label = _label(operation.type, *attrs, *repeats, *names, *map(_type, shown))
            members.append(f'  {nodes[operation]} [label={label}, fillcolor="{fill}", color="{colour}"]')
        if members:
            lines += [f"subgraph cluster_{role} {{", f'  label="{role}"; color="{colour}"', *members, "}"]
    for operation in program.operations:
        for source in dict.fromkeys(variable.producer or variable for variable in _inputs(operation)):
            kept = operation.forward and getattr(source, "role", "forward") == "forward"
            style = 'style=dashed, color="#94a3b8"' if kept else f'color="{COLOURS[operation.role][1]}"'
            lines.append(f"{nodes[source]} -> {nodes[operation]} [{style}]")
    return "digraph program {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def svg(program: Program) -> str | None:
    if not shutil.which("dot"):
        return None
    drawn = subprocess.run(
        ["dot", "-Tsvg"], input=dot(program), capture_output=True, encoding="utf-8", check=True
    )
    return drawn.stdout
