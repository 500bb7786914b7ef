"""LLVM IR for a routine. `lanes` loops become explicit vectors, with a masked tail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.backends.cpu.intrinsics import FRAME, FRAME_ADDRESS, VECTOR_BYTES
from miniflow.backends.cpu.maths import MATHS
from miniflow.backends.cpu.values import I1, I8, I32, I64, TYPES, Values, like, mangled
from miniflow.jit import tree
from miniflow.jit.body import Body, NumberType, returning, translate
from miniflow.jit.tree import BOOL, Buffer, Expr

MAX_UNROLL = 16  # vectors; an unrolled row can live in registers
FEW_ITERATIONS = 3  # so few are quicker one by one than as a masked vector
STREAM_BYTES = 24 << 20  # a routine that touches more would only flush the cache with what it writes
POINTER = I64.as_pointer()
SIGNATURE = ir.FunctionType(
    ir.VoidType(), [POINTER, POINTER, I64, I64, I64]
)  # frame, slots, chunk, chunks, worker


def _stored(dtype: str) -> Any:
    return I8 if dtype == BOOL else TYPES[dtype]


def module_of(routine: tree.Routine) -> str:
    """A module whose function `entry` is the routine. Parameter i is the word `frame[slots[i]]`."""
    emitter = Emitter(ir.Function(ir.Module(), SIGNATURE, "entry"))
    emitter.routine(routine)
    return str(emitter.ir.module)


@cache
def _math_body(name: str, dtype: str, varying: bool) -> Body:
    return returning(translate(MATHS[name], [NumberType(dtype, varying)], dtype, varying), [dtype])


class Emitter(Values):
    def __init__(self, function: ir.Function) -> None:
        function.attributes.add("nounwind")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)
        super().__init__(ir.IRBuilder(start))
        self.frame = function.args[0]
        self.pointers: dict[Buffer, Any] = {FRAME: self.frame}
        self.mask: Any = None  # the active lanes; None for all
        self.tail: Any = None  # the mask of the loop's last, partial vector
        self.tail_lanes = 0  # how many lanes that has, if it is known now
        self.streamed: set[Buffer] = set()
        self.escaping: set[Expr] = set()  # variables that are read outside the block that assigns them

    def routine(self, routine: tree.Routine) -> None:
        b = self.ir
        _, slots, *given = b.function.args
        self.registers.update(zip((tree.CHUNK, tree.CHUNKS, tree.WORKER), given, strict=True))
        self.registers[FRAME_ADDRESS] = b.ptrtoint(self.frame, I64)
        for number, parameter in enumerate(routine.parameters):
            slot = b.gep(self.frame, [b.load(b.gep(slots, [I64(number)]))])
            if isinstance(parameter, Buffer):
                self.pointers[parameter] = b.inttoptr(b.load(slot), _stored(parameter.dtype).as_pointer())
            else:
                self.registers[parameter] = b.load(b.bitcast(slot, TYPES[parameter.dtype].as_pointer()))
        for buffer in routine.locals:
            # With a vector of slack, the tail of a loop needs no masked access.
            memory = self.allocate(ir.ArrayType(_stored(buffer.dtype), (buffer.size or 0) + 16))
            memory.align = VECTOR_BYTES
            self.pointers[buffer] = b.gep(memory, [I32(0), I32(0)])
        if routine.footprint is not tree.ZERO:
            loaded = {buffer for buffer, writes in tree.accesses(routine.block) if not writes}
            self.streamed = {p for p in routine.parameters if isinstance(p, Buffer) and p not in loaded}
            self.streams = b.icmp_signed(">", self.value(routine.footprint), I64(STREAM_BYTES))
        self.escaping = tree.escaping(routine.block)
        self.block(routine.block)
        b.ret_void()

    def math(self, name: str, dtype: str, x: Any) -> Any:
        """Each math function is defined once in a module, for LLVM to inline."""
        label = f"{name}.{mangled(x.type)}"
        if label not in self.ir.module.globals:
            function = ir.Function(self.ir.module, ir.FunctionType(x.type, [x.type]), label)
            function.linkage = "internal"
            function.attributes.add("alwaysinline")
            emitter, body = Emitter(function), _math_body(name, dtype, isinstance(x.type, ir.VectorType))
            emitter.lanes, emitter.registers = self.lanes, {body.parameters[0]: function.args[0]}  # type: ignore[dict-item]
            emitter.block(body.block)
            emitter.ir.ret(emitter.value(body.results[0]))  # type: ignore[arg-type]
        return self.call(label, x.type, x)

    def block(self, statements: tree.Block) -> None:
        for statement in statements:
            match statement:
                case tree.Assign(var, value):
                    self.assign(var, self.value(value))
                case tree.Reduce(var, op, value):
                    partial = self.cell(var, varying=True)
                    self.update(
                        partial,
                        self.apply(op, var.dtype, self.ir.load(partial), self.vector(self.value(value))),
                    )
                case tree.Load(var, buffer, index):
                    self.assign(var, self.load(buffer, index))
                case tree.Store(buffer, index, value):
                    self.store(buffer, index, self.value(value))
                case tree.Prefetch(buffer, index, count):
                    for line in range(0, count, 64 // np.dtype(buffer.dtype).itemsize):
                        address = self.ir.bitcast(self.address(buffer, index + line), POINTER)
                        self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
                case tree.If(condition, then, otherwise):
                    self.branch(condition, then, otherwise)
                case tree.For(var, start, stop, step, body):
                    with self.count(var, self.value(start), self.value(stop), step):
                        self.block(body)
                case tree.While():
                    self.while_loop(statement)
                case tree.Lanes():
                    self.lanes_loop(statement)
                case tree.Require():
                    self.require(statement)
                case tree.Dot():
                    self.dot(statement)
                case tree.Intrinsic(var, "distance", _, buffers):
                    first, second = (self.ir.ptrtoint(self.pointers[buffer], I64) for buffer in buffers)
                    self.assign(
                        var,
                        self.ir.sdiv(self.ir.sub(second, first), I64(np.dtype(buffers[0].dtype).itemsize)),
                    )
                case tree.Intrinsic(var, name, args):
                    self.assign(var, self.on_memory(name, *map(self.value, args)))

    def assign(self, var: Expr, value: Any) -> None:
        value = self.vector(value) if var.varying else value
        if var.mutable and var.varying:
            self.update(self.cell(var), value)
        elif var.mutable or var in self.escaping:
            self.ir.store(value, self.cell(var))
        else:
            self.registers[var] = value

    def update(self, cell: Any, value: Any) -> None:
        """Assign the active lanes."""
        self.ir.store(self.ir.select(self.mask, value, self.ir.load(cell)) if self.mask else value, cell)

    def on_memory(self, name: str, address: Any, *args: Any) -> Any:
        b = self.ir
        if name == "invoke":
            return b.call(b.inttoptr(address, ir.FunctionType(I64, [I64] * len(args)).as_pointer()), args)
        word = b.inttoptr(address, POINTER)
        if name == "peek":
            return b.load_atomic(word, "acquire", 8)
        if name == "poke":
            b.store_atomic(args[0], word, "release", 8)
            return args[0]
        return b.atomic_rmw(name, word, args[0], "seq_cst")

    def dot(self, dot: tree.Dot) -> None:
        """A call of the product routine, with a frame of its own on the stack."""
        b, words = self.ir, list[Any]()
        for tile in (dot.a, dot.b, dot.out):
            words += b.ptrtoint(self.address(tile.buffer, tile.index), I64), self.value(tile.stride)
        words += [I64(int(dot.a.transposed)), I64(int(dot.b.transposed)), b.zext(self.value(dot.adds), I64)]
        words += map(self.value, (dot.rows, dot.columns, dot.depth))
        if "in_order" not in b.module.globals:
            slots = ir.GlobalVariable(b.module, type := ir.ArrayType(I64, len(words)), "in_order")
            slots.linkage, slots.global_constant, slots.initializer = (
                "private",
                True,
                type([*range(len(words))]),
            )
            self.dot_frame = self.allocate(type)
        for index, word in enumerate(words):
            b.store(word, b.gep(self.dot_frame, [I32(0), I32(index)]))
        pointers = (
            b.gep(array, [I32(0), I32(0)]) for array in (self.dot_frame, b.module.globals["in_order"])
        )
        self.call(f"dot_{dot.out.buffer.dtype}", ir.VoidType(), *pointers, I64(0), I64(1), I64(0))

    def short_tail(self, index: Expr) -> bool:
        """Whether an access can be a shorter vector. Masked stores are slow on many CPUs."""
        return bool(self.tail_lanes) and index.op == "ramp" and self.mask is self.tail

    def first_lanes(self, count: int, *vectors: Any) -> Any:
        have = vectors[0].type.count
        picks = ir.VectorType(I32, count)([I32(min(lane, have)) for lane in range(count)])
        return self.ir.shuffle_vector(*vectors, picks)

    def address(self, buffer: Buffer, index: Expr) -> Any:
        """A pointer to an element or to consecutive elements, or else a vector of pointers."""
        b, base, element = self.ir, self.pointers[buffer], _stored(buffer.dtype)
        if not index.varying:
            return b.gep(base, [self.value(index)])
        if index.op == "ramp":
            return b.bitcast(
                b.gep(base, [self.value(index.args[0])]), ir.VectorType(element, self.lanes).as_pointer()
            )
        offsets = b.mul(self.value(index), self.vector(I64(np.dtype(buffer.dtype).itemsize)))
        return b.inttoptr(
            b.add(self.vector(b.ptrtoint(base, I64)), offsets), ir.VectorType(base.type, self.lanes)
        )

    def is_plain(self, buffer: Buffer, index: Expr) -> bool:
        """Whether an access may touch all of its lanes' memory."""
        has_slack = buffer.size is not None and self.mask is self.tail
        return not index.varying or (index.op == "ramp" and (self.mask is None or has_slack))

    def masked(self, action: str, data: Any, address: Any, result: Any, *args: Any) -> Any:
        return self.call(f"llvm.masked.{action}.{mangled(data)}.{mangled(address.type)}", result, *args)

    def load(self, buffer: Buffer, index: Expr) -> Any:
        if index.descends:
            return self.load_reversed(buffer, index.args[0] - index.args[1].args[0])
        b, address, size = self.ir, self.address(buffer, index), np.dtype(buffer.dtype).itemsize
        if self.short_tail(index):
            type = ir.VectorType(_stored(buffer.dtype), self.tail_lanes)
            value = self.first_lanes(
                self.lanes, b.load(b.bitcast(address, type.as_pointer()), align=size), type(None)
            )
        elif self.is_plain(buffer, index):
            value = b.load(address, align=size)
            if index.varying and self.mask:
                value = b.select(self.mask, value, value.type(None))
        else:
            type, mask = ir.VectorType(_stored(buffer.dtype), self.lanes), self.mask or self.vector(I1(1))
            action = "load" if index.op == "ramp" else "gather"
            value = self.masked(action, type, address, type, address, I32(size), mask, type(None))
        if buffer.dtype == BOOL:
            return b.icmp_unsigned("!=", value, value.type(None))
        return b.sext(value, like(value.type, I64)) if buffer.dtype == "int32" else value

    def load_reversed(self, buffer: Buffer, highest: Expr) -> Any:
        """A plain load and a shuffle, which is several times as fast as a gather."""
        order = ir.VectorType(I32, self.lanes)([I32(lane) for lane in reversed(range(self.lanes))])
        mask, self.mask = self.mask, self.mask and self.ir.shuffle_vector(self.mask, self.mask, order)
        value = self.load(buffer, tree.ramp(highest - (self.lanes - 1)))
        self.mask = mask
        return self.ir.shuffle_vector(value, value, order)

    def store(self, buffer: Buffer, index: Expr, value: Any) -> None:
        b, address, size = self.ir, self.address(buffer, index), np.dtype(buffer.dtype).itemsize
        value = self.vector(value) if index.varying else value
        if buffer.dtype in (BOOL, "int32"):
            value = (b.zext if buffer.dtype == BOOL else b.trunc)(
                value, like(value.type, _stored(buffer.dtype))
            )
        whole_line = index.op == "ramp" and not self.mask and self.lanes * size == VECTOR_BYTES
        if whole_line and buffer in self.streamed:
            self.stream(value, address, size)
        elif self.short_tail(index):
            value = self.some_lanes(value, 0, self.tail_lanes)
            b.store(value, b.bitcast(address, value.type.as_pointer()), align=size)
        elif self.is_plain(buffer, index):
            if index.varying and self.mask:
                value = b.select(self.mask, value, b.load(address, align=size))
            b.store(value, address, align=size)
        else:
            action, mask = "store" if index.op == "ramp" else "scatter", self.mask or self.vector(I1(1))
            self.masked(action, value.type, address, ir.VoidType(), value, address, I32(size), mask)

    def stream(self, value: Any, address: Any, size: int) -> None:
        """In a large routine, write a whole cache line straight to memory, without reading it first."""
        b = self.ir
        aligned = b.icmp_unsigned("==", b.and_(b.ptrtoint(address, I64), I64(VECTOR_BYTES - 1)), I64(0))
        with b.if_else(b.and_(self.streams, aligned)) as (direct, cached):
            with direct:
                store = b.store(value, address, align=VECTOR_BYTES)
                store.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
                b.fence("release", "singlethread")  # no instruction, but it stops LLVM merging the two stores
            with cached:
                b.store(value, address, align=size)

    def active(self, condition: Any) -> Any:
        return self.ir.and_(self.mask, condition) if self.mask else condition

    def branch(self, condition: Expr, then: tree.Block, otherwise: tree.Block) -> None:
        b, test, outer = self.ir, self.value(condition), self.mask
        if not condition.varying:
            with b.if_else(test) as branches:
                for branch, block in zip(branches, (then, otherwise), strict=True):
                    with branch:
                        self.block(block)
            return
        masks = self.active(test), self.active(self.apply("not", BOOL, test))
        for self.mask, block in zip(masks, (then, otherwise), strict=True):
            if block:
                with b.if_then(self.any(self.mask)):
                    self.block(block)
        self.mask = outer

    @contextmanager
    def repeat(self, condition: Callable[[], Any], hint: str = "llvm.loop.unroll.disable") -> Iterator[None]:
        b = self.ir
        head, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(condition(), body, end)
        b.position_at_end(body)
        yield
        # A loop's metadata must name itself first, which llvmlite can express only after the fact.
        module = b.module
        node = module.add_metadata([ir.MetaDataString(module, head.name), module.add_metadata([hint])])
        node.operands = (node, *node.operands[1:])
        b.branch(head).set_metadata("llvm.loop", node)
        b.position_at_end(end)

    @contextmanager
    def count(self, var: Expr, start: Any, stop: Any, step: int, unroll: bool = False) -> Iterator[None]:
        b, cell = self.ir, self.cell(var)
        b.store(start, cell)
        hint = "llvm.loop.unroll.full" if unroll else "llvm.loop.unroll.runtime.disable"
        with self.repeat(lambda: b.icmp_signed("<" if step > 0 else ">", b.load(cell), stop), hint):
            yield
            b.store(b.add(b.load(cell), I64(step), flags=["nsw"]), cell)

    def while_loop(self, loop: tree.While) -> None:
        def condition() -> Any:
            self.block(loop.head)
            return self.value(loop.condition)

        with self.repeat(condition):
            self.block(loop.body)

    def lanes_loop(self, loop: tree.Lanes) -> None:
        count, lanes = loop.stop - loop.start, VECTOR_BYTES // np.dtype(loop.real).itemsize
        if loop.serial:
            self.vector_loop(loop, 1)
        elif count.constant is not None:
            self.vector_loop(loop, min(1 << max(count.constant - 1, 0).bit_length(), lanes))
        else:
            few = self.ir.icmp_signed("<=", self.value(count), I64(FEW_ITERATIONS))
            with self.ir.if_else(few) as branches:
                for branch, width in zip(branches, (1, lanes), strict=True):
                    with branch:
                        self.vector_loop(loop, width)

    def vector_loop(self, loop: tree.Lanes, lanes: int) -> None:
        b, start, stop = self.ir, self.value(loop.start), self.value(loop.stop)
        self.lanes, reductions, known = lanes, loop.reductions, (loop.stop - loop.start).constant
        for var, op in reductions.items():
            b.store(self.vector(self.value(tree.identity(op, var.dtype))), self.cell(var, varying=True))
        b.store(start, self.cell(loop.var))
        if known == lanes:
            self.block(loop.body)
        elif known is None or known > lanes:
            unroll = known is not None and known <= MAX_UNROLL * lanes
            with self.count(loop.var, start, b.sub(stop, I64(lanes - 1)), lanes, unroll):
                self.block(loop.body)
        if known is None and lanes > 1:
            left = b.sub(stop, self.value(loop.var))
            with b.if_then(b.icmp_signed(">", left, I64(0))):
                self.tail_vector(
                    loop, b.icmp_signed("<", self.lane_numbers(I32), self.vector(b.trunc(left, I32)))
                )
        elif known is not None and known > 0 and known % lanes:
            self.tail_lanes = known % lanes
            self.tail_vector(
                loop, ir.VectorType(I1, lanes)([I1(int(i < self.tail_lanes)) for i in range(lanes)])
            )
        for var, op in reductions.items():
            combined = self.reduce(op, var.dtype, b.load(self.cell(var, varying=True)))
            self.assign(var, self.apply(op, var.dtype, self.value(var), combined))

    def tail_vector(self, loop: tree.Lanes, mask: Any) -> None:
        self.mask = self.tail = mask
        self.block(loop.body)
        self.mask, self.tail, self.tail_lanes = None, None, 0

    def require(self, statement: tree.Require) -> None:
        b, failed = self.ir, self.apply("not", BOOL, self.value(statement.condition))
        if varying := any(expr.varying for expr in tree.expressions_in(statement)):
            failed = self.active(self.vector(failed))
        with b.if_then(self.any(failed) if varying else failed, likely=False):
            assert statement.code
            code, *values = map(self.value, (statement.code, *statement.values))
            if varying:
                lane = self.intrinsic("cttz", b.bitcast(failed, ir.IntType(self.lanes)), I1(0))
                values = [b.extract_element(self.vector(value), lane) for value in values]
            first = b.extract_value(b.cmpxchg(self.frame, I64(0), code, "seq_cst"), 1)
            with b.if_then(first):
                for slot, value in enumerate(values, 1):
                    b.store(value, b.gep(self.frame, [I64(slot)]))
            b.ret_void()
