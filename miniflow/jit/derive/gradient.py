"""Makes the body that computes another's gradient."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import language, tree
from miniflow.jit.body import Body, simplified
from miniflow.jit.builder import Builder, Region
from miniflow.jit.derive.form import Form
from miniflow.jit.derive.interface import Interface, MarkedBuilder, Source
from miniflow.jit.derive.pruning import closure, pruned
from miniflow.jit.derive.reverse import Reverse
from miniflow.jit.derive.shadows import Shadows, SiblingsSum
from miniflow.jit.derive.ssa import NotDerivedError, flows, refusal
from miniflow.jit.derive.tapes import Tapes
from miniflow.jit.inlining import inline
from miniflow.jit.tree import INT, ZERO, Buffer, Expr
from miniflow.jit.views import Window


@dataclass(frozen=True)
class Request:
    """Which gradients to derive. Arguments are counted as in a `Source`."""

    body: Body
    kind: str  # of the launch
    varied: frozenset[int]  # the arguments whose gradients are wanted
    arrived: frozenset[int]  # those that have an incoming gradient
    direct: frozenset[int] = frozenset()  # and of them, those that get it straight from the op's caller
    intact: frozenset[int] = frozenset()  # the results that are stored as they are, and not summed
    once: frozenset[int] = frozenset()  # the outputs in which the kernel promises to overwrite nothing
    equal: tuple[tuple[Expr, Expr], ...] = ()  # sizes of views, each with one that has the same value
    saves: bool = False  # whether the forward body may be changed, to save values


@dataclass(frozen=True)
class Gradient:
    body: Body
    kind: str
    sources: list[Source]  # for the body's parameters, and then for its results
    unchanged: list[int]  # the written arguments whose incoming gradient is also that of their old contents
    forward: Body | None  # to launch in place of the original, with a further output for each saved tensor
    saved: dict[int, Expr]  # for each of those: one item's elements, in the terms of `Body.scratch`


def derive(request: Request) -> Gradient:
    try:
        return _Derivation(request).gradient()
    except NotDerivedError:
        raise
    except CompileError as error:  # such as a loop's bound that now differs between lanes
        raise refusal(
            request.body.where, f"in the backward pass {error}", "Compute that outside `lanes`"
        ) from None


class _Derivation:
    def __init__(self, request: Request) -> None:
        self.request, self.body = request, request.body
        lanes = [s.real for s in tree.walk(self.body.block) if isinstance(s, tree.Lanes)]
        floats = [p.buffer.dtype for p in self.body.parameters if isinstance(p, Window)]
        real = next(filter(tree.is_float, lanes + floats), "float64")
        mark = f"_{len(self.body.parameters)}_"  # a body that already saves values has more parameters
        self.b = MarkedBuilder(real, in_lanes=self.body.in_lanes, where=self.body.where, mark=mark)
        self.form, self.interface = Form(self.body, self.b, request.equal), Interface(self.body, self.b)
        self.tapes = Tapes(self.form, self.interface, request.kind, request.saves)
        self.arguments: list[Any] = [
            getattr(p, "buffer", p) for p in self.body.parameters
        ] + self.form.results

    def gradient(self) -> Gradient:
        request, interface, arguments = self.request, self.interface, self.arguments
        varied, arrived, once = (
            {arguments[index] for index in indices}
            for indices in (request.varied, request.arrived, request.once)
        )
        edges = list(flows(self.form.steps))
        active = closure(varied, edges) & closure(arrived, [edge[::-1] for edge in edges])
        shadows = Shadows(self.tapes, active, varied, arrived, once)
        returned = [index for index in range(len(self.body.parameters), len(arguments)) if arguments[index]]
        after = {index: self._number("after", index) for index in returned}
        outputs = {arguments[index]: after[index] for index in returned if index in request.intact}
        seeds = {index: self._number("incoming", index) for index in returned if index in request.arrived}
        reverse = Reverse(shadows, outputs, {seeds.get(index, arguments[index]) for index in request.direct})
        adjoints = reverse.reverse(self.form.steps, [(arguments[index], d) for index, d in seeds.items()])
        results = {Source("gradient", arguments.index(var)): d for var, d in adjoints.items()}

        self._add_forward_arguments()
        windows = [p for p in interface.parameters.values() if isinstance(p, Window)]
        recording = self.tapes.recording({*self.b.locals, *interface.scratch})
        block = interface.prologue + recording + self.b.block
        block = pruned(block, {w.buffer for w in windows if w.role.writes}, results.values())
        used = {buffer for buffer, _ in tree.accesses(block)}
        for buffer in interface.refusals.keys() & used:
            raise interface.refusals[buffer]

        scratch = {buffer: size for buffer, size in interface.scratch.items() if buffer in used}
        exprs = [e for statement in tree.walk(block) for e in tree.expressions_in(statement)]
        parameters = self._needed(used, set(tree.parts_of(*exprs, *results.values(), *scratch.values())))
        body = replace(
            self.body,
            name=f"{self.body.name}_grad",
            parameters=(*parameters.values(),),
            locals=[local for local in self.body.locals + self.b.locals if local in used],
            scratch=scratch,
            block=block,
            results=(*results.values(),),
        )
        kind = request.kind
        if any(w.role is SiblingsSum for w in windows):
            body, kind = _by_sequence(body, self.b), "sequence"
        unchanged = [
            interface.index(buffer)
            for buffer in varied & arrived & interface.indices.keys()
            if buffer in shadows.constant or buffer not in shadows.buffers
        ]
        return Gradient(body, kind, [*parameters, *results], unchanged, *self._saving(used))

    def _number(self, kind: Any, index: int) -> Expr:
        var = self.interface.parameters[Source(kind, index)] = self.b.var(self.arguments[index].dtype, True)
        return var

    def _add_forward_arguments(self) -> None:
        """The forward code runs again on its inputs, and on scratch in place of what it wrote."""
        interface = self.interface
        for index, parameter in enumerate(self.body.parameters):
            if isinstance(parameter, Expr):
                interface.parameters[Source("before", index)] = parameter
        for buffer, indices in interface.indices.items():
            window = interface.window(buffer)
            assert window
            if not window.role.writes:
                interface.add("before", buffer)
                continue
            if window.role is language.SharedOut:
                cause = "it needs values that the body overwrites in a SharedOut"
                interface.refusals[buffer] = refusal(self.body.where, cause, "Work in a `local`")
            if any(self.body.parameters[index].role.reads for index in indices):  # type: ignore[union-attr]
                interface.initialize(buffer, interface.add("before", buffer))
            interface.scratch[buffer] = window.size
            interface.add("after", buffer)

    def _needed(self, buffers: set[Buffer], variables: set[Expr]) -> dict[Source, Window | Expr]:
        """The parameters that are used, or that give a size which is."""
        every = self.interface.parameters
        needed = {
            source: p
            for source, p in every.items()
            if (p.buffer in buffers or p.role.writes if isinstance(p, Window) else p in variables)
        }
        for source, parameter in every.items():
            known = {size for p in needed.values() for size in _sizes_of(p)}
            if not variables.isdisjoint(set(_sizes_of(parameter)) - known):
                needed[source] = parameter
        # The backward pass repeats no `require`, so it must not run unless the forward pass has.
        for source in every if self.body.effects.can_fail else ():
            if source.kind == "after" and source.index in self.request.arrived:
                needed[source] = every[source]
        return needed

    def _saving(self, used: set[Buffer]) -> tuple[Body | None, dict[int, Expr]]:
        saved = {
            index: found for index, found in enumerate(self.tapes.saved.values()) if found[0].buffer in used
        }
        if not saved:
            return None, {}
        windows = [window for window, _ in saved.values()]
        with self.b.into([]) as block:
            for window in (window for window in windows if window.role is language.SeqOut):
                self.b.zero(window.region)
        block += self.tapes.recording({window.buffer for window in windows})
        forward = replace(self.body, parameters=(*self.body.parameters, *windows), block=block)
        return simplified(forward), {index: size for index, (_, size) in saved.items()}


def _sizes_of(parameter: Window | Expr) -> Iterable[Expr]:
    sizes = (parameter.rows, parameter.width) if isinstance(parameter, Window) else ()
    return (size for size in sizes if size and size.op == "var")


def _by_sequence(body: Body, b: Builder) -> Body:
    """A `per_row` body as a `per_sequence` one, which loops over the rows."""
    roles = {language.Siblings: language.In, SiblingsSum: language.Out, language.SeqSum: language.SeqOut}
    item = {question: var for question, var in body.item.items() if question is not language.position}
    b.block, b.locals = [], []
    parameters: list[Any] = []
    for parameter in body.parameters:
        if isinstance(parameter, Window):
            if parameter.role in (SiblingsSum, language.SeqSum):
                b.zero(Region(parameter.buffer, ZERO, None, parameter.size))
            rows = b.var(INT) if parameter.role.part == "own" else parameter.rows
            parameter = replace(parameter, rows=rows, role=roles.get(parameter.role, parameter.role))
        parameters.append(parameter)
    with b.loop(0, item[language.length]) as position:
        given: dict[Any, Any] = {var: var for var in item.values()}
        given |= {item[language.row]: item[language.row] + position, body.item[language.position]: position}
        given |= {buffer: Region(buffer, ZERO, None, ZERO) for buffer in body.scratch}
        arguments = [
            p if not isinstance(p, Window) else p.region.row(position) if p.role.part == "own" else p.region
            for p in body.parameters
        ]
        inline(b, body, arguments, given)
    return replace(body, parameters=(*parameters,), item=item, locals=b.locals, block=b.block)
