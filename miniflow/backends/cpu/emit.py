"""LLVM IR for a routine. `lanes` loops become explicit vectors, with a masked tail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.backends.cpu.intrinsics import FRAME, FRAME_ADDRESS, NONZERO_BITS, VECTOR_BYTES
from miniflow.backends.cpu.maths import MATHS
from miniflow.backends.cpu.memory import Memory, stored
from miniflow.backends.cpu.prefetching import QUEUE
from miniflow.backends.cpu.values import I1, I8, I32, I64, TYPES, mangled
from miniflow.jit import tree
from miniflow.jit.body import Body, NumberType, returning, translate
from miniflow.jit.tree import BOOL, Buffer, Expr

MAX_UNROLL = 16  # vectors; an unrolled row can live in registers
FEW_ITERATIONS = 3  # so few are quicker one by one than as a masked vector
STREAM_BYTES = 24 << 20  # a routine that touches more would only flush the cache with what it writes
POINTER = I64.as_pointer()
# A routine takes the frame, its slots, its chunk, the number of chunks, and its worker's number.
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, I64, I64, I64])

# llvmlite fills its table of escapes on first use, which two threads must not do at once.
str(ir.Constant(ir.ArrayType(I8, 1), bytearray(1)))


def module_of(routine: tree.Routine) -> str:
    """A module whose function `entry` is the routine. Parameter i is the word `frame[slots[i]]`."""
    emitter = Emitter(ir.Function(ir.Module(), SIGNATURE, "entry"))
    emitter.ir.function.attributes.alignstack = VECTOR_BYTES  # or spilled vectors would straddle cache lines
    emitter.routine(routine)
    return str(emitter.ir.module)


@cache
def _math_body(name: str, dtype: str, varying: bool) -> Body:
    return returning(translate(MATHS[name], [NumberType(dtype, varying)], dtype, varying), [dtype])


class Emitter(Memory):
    def __init__(self, function: ir.Function) -> None:
        function.attributes.add("nounwind")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)
        super().__init__(ir.IRBuilder(start))
        self.frame = function.args[0]
        self.pointers[FRAME] = self.frame
        self.escaping: set[Expr] = set()  # variables that are read outside the block that assigns them

    def routine(self, routine: tree.Routine) -> None:
        b = self.ir
        _, slots, *given = b.function.args
        self.registers.update(zip((tree.CHUNK, tree.CHUNKS, tree.WORKER), given, strict=True))
        self.registers[FRAME_ADDRESS] = b.ptrtoint(self.frame, I64)
        for number, parameter in enumerate(routine.parameters):
            slot = b.gep(self.frame, [b.load(b.gep(slots, [I64(number)]))])
            if isinstance(parameter, Buffer):
                self.pointers[parameter] = b.inttoptr(b.load(slot), stored(parameter.dtype).as_pointer())
            else:
                self.registers[parameter] = b.load(b.bitcast(slot, TYPES[parameter.dtype].as_pointer()))
        for buffer in routine.locals:
            # With a vector of slack, the tail of a loop needs no masked access.
            memory = self.allocate(ir.ArrayType(stored(buffer.dtype), (buffer.size or 0) + 16))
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
                case tree.Intrinsic(var, name, args, buffers):
                    self.assign(var, self.primitive(name, buffers, *map(self.value, args)))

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

    def primitive(self, name: str, buffers: tuple[Buffer, ...], *args: Any) -> Any:
        """The instructions for one of the primitives in intrinsics.py."""
        b, pointers = self.ir, [self.pointers[buffer] for buffer in buffers]
        if name == "address":
            return b.ptrtoint(b.gep(pointers[0], args), I64)
        if name == "prefetch_line":
            self.call("llvm.prefetch.p0", ir.VoidType(), b.inttoptr(*args, POINTER), I32(0), I32(2), I32(1))
            return args[0]
        if name == "nonzeros":
            type = ir.VectorType(stored(buffers[0].dtype), NONZERO_BITS)
            values = b.load(b.bitcast(b.gep(pointers[0], args), type.as_pointer()), align=1)
            return b.zext(
                b.bitcast(b.fcmp_unordered("!=", values, type(None)), ir.IntType(NONZERO_BITS)), I64
            )
        if name == "trailing_zeros":
            return self.intrinsic("cttz", *args, I1(1))
        return self.on_memory(name, *args)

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
        words.append(b.ptrtoint(self.pointers[QUEUE], I64) if QUEUE in self.pointers else I64(0))
        if "in_order" not in b.module.globals:
            slots = ir.GlobalVariable(b.module, type := ir.ArrayType(I64, len(words)), "in_order")
            slots.linkage, slots.global_constant = "private", True
            slots.initializer = type([*range(len(words))])
            self.dot_frame = self.allocate(type)
        for index, word in enumerate(words):
            b.store(word, b.gep(self.dot_frame, [I32(0), I32(index)]))
        pointers = (
            b.gep(array, [I32(0), I32(0)]) for array in (self.dot_frame, b.module.globals["in_order"])
        )
        self.call(f"dot_{dot.out.buffer.dtype}", ir.VoidType(), *pointers, I64(0), I64(1), I64(0))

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
