"""The typed tree as text, and the rules that a well-formed one keeps."""

from collections.abc import Iterable, Iterator

from miniflow.jit import tree
from miniflow.jit.tree import BOOL, INT, Buffer, Expr

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
INFIX |= {"shr": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def show_expr(expr: Expr) -> str:
    if expr.op == "var":
        return expr.value
    if expr.op == "const":
        return f"{expr.value:.9g}f" if expr.dtype == "float32" else repr(expr.value)
    args = [*map(show_expr, expr.args)]
    if expr.op in INFIX:
        return f"({args[0]} {INFIX[expr.op]} {args[1]})"
    return f"{expr.dtype if expr.op == 'cast' else expr.op}({', '.join(args)})"


def show_declaration(item: Expr | Buffer) -> str:
    if isinstance(item, Buffer):
        return f"{item.name}: {item.dtype}[{item.size or ''}]"
    return f"{item.value}: {'mutable ' * item.mutable}{'varying ' * item.varying}{item.dtype}"


def _tile(tile: tree.Tile) -> str:
    return (
        f"tile({tile.buffer.name}[{show_expr(tile.index)}], {show_expr(tile.stride)}){'.T' * tile.transposed}"
    )


def _line(statement: tree.Statement) -> str:
    shown = [*map(show_expr, tree.expressions_in(statement))]
    match statement:
        case tree.Assign(var):
            return f"{show_declaration(var)} = {shown[0]}"
        case tree.Load(var, buffer):
            return f"{show_declaration(var)} = {buffer.name}[{shown[0]}]"
        case tree.Store(buffer):
            return f"{buffer.name}[{shown[0]}] = {shown[1]}"
        case tree.Reduce(_, op):
            return f"reduce {shown[0]} by {op} with {shown[1]}"
        case tree.Prefetch(buffer, _, count):
            return f"prefetch {count} from {buffer.name}[{shown[0]}]"
        case tree.Dot(a, b, out):
            return "{} = {} @ {}, rows {}, columns {}, depth {}, adds {}".format(
                *map(_tile, (out, a, b)), *shown[-4:]
            )
        case tree.Intrinsic(var, name):
            text = [repr(statement.text)] if statement.text else []
            return f"{show_declaration(var)} = {name}({', '.join(text + shown)})"
        case tree.If():
            return f"if {shown[0]}:"
        case tree.For(var, _, _, step):
            return (
                f"for {var.value} in {'parallel ' * statement.parallel}range({shown[0]}, {shown[1]}, {step}):"
            )
        case tree.Lanes(var, _, _, real, _, serial):
            return f"for {var.value} in {'serial ' * serial}lanes({shown[0]}, {shown[1]}) of {real}:"
        case tree.While():
            return f"while {shown[0]}, found by:"
        case tree.Require(_, message, _, code):
            return (
                f"require {shown[0]}, or report {shown[3] if code else repr(message)}, {shown[1]}, {shown[2]}"
            )
    return f"assume 0 <= {shown[0]} < {shown[1]}"


def _lines(block: tree.Block, indent: str) -> Iterator[str]:
    for statement in block:
        yield indent + _line(statement)
        for number, inner in enumerate(tree.blocks_in(statement)):
            if number and inner:
                yield indent + ("else:" if isinstance(statement, tree.If) else "do:")
            yield from _lines(inner, indent + "    ")


def show(name: str, routine: tree.Routine) -> str:
    """The text holds all that shapes the machine code, so it also names that code in the cache."""
    lines = [f"def {name}({', '.join(map(show_declaration, routine.parameters))}):"]
    if routine.footprint is not tree.ZERO:
        lines.append(f"    footprint {show_expr(routine.footprint)}")
    lines += [f"    {show_declaration(buffer)}" for buffer in routine.locals]
    return "\n".join([*lines, *_lines(routine.block, "    ")])


def verify(routine: tree.Routine, given: Iterable[Expr | Buffer] = (), in_lanes: bool = False) -> None:
    """Raise AssertionError at the first statement that breaks a rule."""
    known = {tree.CHUNK, tree.CHUNKS, tree.WORKER, *given, *routine.parameters, *routine.locals}

    def check(block: tree.Block, in_lanes: bool) -> None:
        for statement in block:
            if isinstance(statement, tree.While):
                check(statement.head, in_lanes)
            if fault := _fault(statement, known, in_lanes):
                raise AssertionError(f"{fault}: {_line(statement)}")
            known.update([statement.var] if hasattr(statement, "var") else [])
            for inner in [statement.body] if isinstance(statement, tree.While) else tree.blocks_in(statement):
                check(inner, in_lanes or isinstance(statement, tree.Lanes))

    check(routine.block, in_lanes)


def _fault(statement: tree.Statement, known: set[Expr | Buffer], in_lanes: bool) -> str | None:
    for expr in tree.parts_of(*tree.expressions_in(statement)):
        if expr.op == "var" and expr not in known:
            return f"{expr.value} has no value yet"
        if expr.varying and not in_lanes:
            return "a value varies outside a lanes loop"
        if len({arg.dtype for arg in expr.args[expr.op == "select" :]}) > 1:
            return f"the operands of {expr.op} differ in type"
    match statement:
        case tree.Assign(var, value) if var.dtype != value.dtype or value.varying > var.varying:
            return "a variable cannot hold its value"
        case tree.Assign(var) if var in known and not (var.mutable and var.varying == in_lanes):
            return "a variable cannot be assigned again here"
        case tree.Load(_, buffer, at) | tree.Store(buffer, at) if buffer not in known or at.dtype != INT:
            return "an access needs a declared buffer and an integer"
        case tree.Store(buffer, at, value) if at.varying < in_lanes or value.dtype != tree.computed_as(
            buffer.dtype
        ):
            return "a store needs the buffer's type, and an element for each lane"
        case tree.Lanes() | tree.Dot() if in_lanes:
            return "this cannot be inside a lanes loop"
        case tree.Reduce(var) if not in_lanes or var.varying or not var.mutable:
            return "only a lanes loop reduces, and only into a variable from outside it"
        case tree.For(_, start, stop) if start.varying or stop.varying:
            return "a loop's bounds vary"
        case tree.If(test) | tree.While(_, test) | tree.Require(test) if test.dtype != BOOL:
            return "a condition is no bool"
    return None
