"""LLVM IR for a kernel's statements. `lanes` loops become explicit vectors, with a masked tail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.jit import tree
from miniflow.jit.cpu.values import I1, I8, I32, I64, TYPES, Values, like, mangled
from miniflow.jit.tree import BOOL, Buffer, Expr

VECTOR_BYTES = 64  # the same on every CPU: LLVM splits vectors that are too wide
MAX_UNROLL = 16  # vectors; an unrolled row can live in registers
FEW_TURNS = 3  # so few are quicker one by one than as a masked vector
STREAM_BYTES = 24 << 20  # a kernel that touches more would only flush the cache with what it writes
POINTER = I64.as_pointer()
# kernel(frame, slots, chunk, chunks, worker); `chunk == chunks` asks for the finish.
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, I64, I64, I64])


def _stored(dtype: str) -> Any:
    return I8 if dtype == BOOL else TYPES[dtype]


def define(module: ir.Module, kernel: tree.Kernel) -> ir.Function:
    function = ir.Function(module, SIGNATURE, "kernel")
    function.linkage = "internal"
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    Emitter(ir.IRBuilder(start)).kernel(kernel)
    return function


class Emitter(Values):
    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder)
        self.frame = builder.function.args[0]
        self.pointers: dict[Buffer, Any] = {}
        self.mask: Any = None  # the active lanes; None for all
        self.tail: Any = None  # the mask of the loop's last, partial vector

    def kernel(self, kernel: tree.Kernel) -> None:
        b = self.ir
        _, slots, *given = b.function.args
        for var, value in zip((tree.CHUNK, tree.CHUNKS, tree.WORKER), given, strict=True):
            b.store(value, self.cell(var))
        for number, parameter in enumerate(kernel.parameters):
            slot = b.gep(self.frame, [b.load(b.gep(slots, [I64(number)]))])
            if isinstance(parameter, Buffer):
                self.pointers[parameter] = b.inttoptr(b.load(slot), _stored(parameter.dtype).as_pointer())
            else:
                b.store(b.load(b.bitcast(slot, TYPES[parameter.dtype].as_pointer())), self.cell(parameter))
        for buffer in kernel.locals:
            # With a vector of slack, the tail of a loop needs no masked access.
            memory = self.allocate(ir.ArrayType(_stored(buffer.dtype), (buffer.size or 0) + 16))
            memory.align = VECTOR_BYTES
            self.pointers[buffer] = b.gep(memory, [I32(0), I32(0)])
        self.loaded = {s.buffer for s in tree.walk(kernel.body) if isinstance(s, tree.Load)}
        self.streams = b.icmp_signed(">", self.value(kernel.footprint or tree.CHUNK * 0), I64(STREAM_BYTES))
        with b.if_else(b.icmp_signed("<", *given[:2])) as (chunk, finish):
            with chunk:
                self.block(kernel.body)
            with finish:
                self.block(kernel.finish)
        b.ret_void()

    def block(self, statements: tree.Block) -> None:
        for statement in statements:
            match statement:
                case tree.Assign(var, value):
                    self.assign(var, self.value(value))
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

    def assign(self, var: Expr, value: Any) -> None:
        if var.varying:
            value = self.vector(value)
            if var.mutable and self.mask:
                value = self.ir.select(self.mask, value, self.ir.load(self.cell(var)))
        self.ir.store(value, self.cell(var))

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
        if self.is_plain(buffer, index):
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
        if whole_line and buffer.size is None and buffer not in self.loaded:
            self.stream(value, address, size)
        elif self.is_plain(buffer, index):
            if index.varying and self.mask:
                value = b.select(self.mask, value, b.load(address, align=size))
            b.store(value, address, align=size)
        else:
            action, mask = "store" if index.op == "ramp" else "scatter", self.mask or self.vector(I1(1))
            self.masked(action, value.type, address, ir.VoidType(), value, address, I32(size), mask)

    def stream(self, value: Any, address: Any, size: int) -> None:
        """In a large kernel, write a whole cache line straight to memory, without reading it first."""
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
        if count.constant is not None:
            self.vector_loop(loop, count.constant if count.constant in (lanes // 4, lanes // 2) else lanes)
            return
        with self.ir.if_else(self.ir.icmp_signed("<=", self.value(count), I64(FEW_TURNS))) as branches:
            for branch, width in zip(branches, (1, lanes), strict=True):
                with branch:
                    self.vector_loop(loop, width)

    def vector_loop(self, loop: tree.Lanes, lanes: int) -> None:
        b, start, stop = self.ir, self.value(loop.start), self.value(loop.stop)
        self.lanes = lanes
        for reduction in loop.reductions:
            self.assign(reduction.partial, self.value(tree.identity(reduction.op, reduction.partial.dtype)))
        known = (loop.stop - loop.start).constant
        unroll = known is not None and known <= MAX_UNROLL * lanes
        with self.count(loop.var, start, b.sub(stop, I64(lanes - 1)), lanes, unroll):
            self.block(loop.body)
        if lanes > 1 and (known is None or known % lanes):
            left = b.sub(stop, self.value(loop.var))
            with b.if_then(b.icmp_signed(">", left, I64(0))):
                self.mask = self.tail = b.icmp_signed(
                    "<", self.lane_numbers(I32), self.vector(b.trunc(left, I32))
                )
                self.block(loop.body)
                self.mask = self.tail = None
        for reduction in loop.reductions:
            partial = reduction.partial
            self.assign(reduction.result, self.reduce(reduction.op, partial.dtype, self.value(partial)))

    def require(self, statement: tree.Require) -> None:
        b, failed = self.ir, self.apply("not", BOOL, self.value(statement.condition))
        varying = statement.condition.varying
        with b.if_then(self.any(failed := self.active(failed)) if varying else failed, likely=False):
            code, *values = map(self.value, statement.report)
            if varying:
                lane = self.intrinsic("cttz", b.bitcast(failed, ir.IntType(self.lanes)), I1(0))
                values = [b.extract_element(self.vector(value), lane) for value in values]
            first = b.extract_value(b.cmpxchg(self.frame, I64(0), code, "seq_cst"), 1)
            with b.if_then(first):
                for slot, value in enumerate(values, 1):
                    b.store(value, b.gep(self.frame, [I64(slot)]))
            b.ret_void()
