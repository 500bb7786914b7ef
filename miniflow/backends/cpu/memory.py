"""LLVM instructions for loads and stores, of scalars and of vectors under a mask."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES
from miniflow.backends.cpu.values import I1, I8, I32, I64, TYPES, Values, like, mangled
from miniflow.jit import tree
from miniflow.jit.tree import BOOL, Buffer, Expr

MAX_STRIDE = 4  # up to here, whole vectors and a shuffle are quicker than a gather or a scatter


def stored(dtype: str) -> Any:
    return I8 if dtype == BOOL else TYPES[dtype]


def _progression(index: Expr) -> tuple[Expr, int] | None:
    """The first lane's value and the step to the next, if that step is a constant."""
    if not index.varying:
        return index, 0
    if index.op == "ramp":
        return index.args[0], 1
    if index.op not in ("add", "mul"):
        return None
    left, right = map(_progression, index.args)
    if not (left and right):
        return None
    if index.op == "add":
        return left[0] + right[0], left[1] + right[1]
    factor = index.args[0].constant or index.args[1].constant
    return (left[0] * right[0], (left[1] + right[1]) * factor) if factor else None


class Memory(Values):
    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder)
        self.pointers: dict[Buffer, Any] = {}
        self.mask: Any = None  # the active lanes; None for all
        self.tail: Any = None  # the mask of the loop's last, partial vector
        self.tail_lanes = 0  # how many lanes that has, if it is known now
        self.streamed: set[Buffer] = set()  # outputs that may bypass the cache
        self.streams: Any = None  # whether they do in this run

    def short_tail(self, index: Expr) -> bool:
        """Whether an access can be a shorter vector. Masked stores are slow on many CPUs."""
        return bool(self.tail_lanes) and index.op == "ramp" and self.mask is self.tail

    def first_lanes(self, count: int, first: Any, second: Any) -> Any:
        return self.shuffled(first, second, (min(lane, first.type.count) for lane in range(count)))

    def address(self, buffer: Buffer, index: Expr) -> Any:
        """A pointer to an element or to consecutive elements, or else a vector of pointers."""
        b, base, element = self.ir, self.pointers[buffer], stored(buffer.dtype)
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

    def masked_load(self, action: str, type: Any, address: Any, size: int, mask: Any) -> Any:
        value = self.masked(action, type, address, type, address, I32(size), mask, type(None))
        # Or LLVM merges the load into a later `select` on its mask, even past a store to its memory.
        self.ir._insert(frozen := ir.Instruction(self.ir.block, type, "freeze", [value]))
        return frozen

    def strided(self, buffer: Buffer, index: Expr) -> tuple[Any, int] | None:
        """If all lanes are active and a few elements apart: a pointer to their whole span, and the stride."""
        first, stride = _progression(index) or (index, 0)
        if self.mask or self.lanes == 1 or not 1 < stride <= MAX_STRIDE:
            return None
        span = ir.VectorType(stored(buffer.dtype), self.lanes * stride)
        return self.ir.bitcast(self.address(buffer, first), span.as_pointer()), stride

    def shuffled(self, first: Any, second: Any, picks: Iterable[int]) -> Any:
        numbers = [*map(I32, picks)]
        return self.ir.shuffle_vector(first, second, ir.VectorType(I32, len(numbers))(numbers))

    def load_strided(self, buffer: Buffer, span: Any, stride: int) -> Any:
        """Only a local buffer has the slack to read past the last lane's element."""
        count, size = self.lanes * stride, np.dtype(buffer.dtype).itemsize
        if buffer.size is None:
            mask = ir.VectorType(I1, count)([I1(int(i <= count - stride)) for i in range(count)])
            whole = self.masked_load("load", ir.VectorType(stored(buffer.dtype), count), span, size, mask)
        else:
            whole = self.ir.load(span, align=size)
        return self.shuffled(whole, whole, range(0, count, stride))

    def store_strided(self, value: Any, span: Any, stride: int, size: int) -> None:
        """It writes back the elements between the lanes', so no other thread may share the buffer."""
        count = self.lanes * stride
        spread = self.shuffled(value, value, (i // stride for i in range(count)))
        picks = (i if i % stride else count + i for i in range(count))
        self.ir.store(self.shuffled(self.ir.load(span, align=size), spread, picks), span, align=size)

    def load(self, buffer: Buffer, index: Expr) -> Any:
        if index.descends:
            return self.load_reversed(buffer, index.args[0] - index.args[1].args[0])
        b, address, size = self.ir, self.address(buffer, index), np.dtype(buffer.dtype).itemsize
        if strided := self.strided(buffer, index):
            value = self.load_strided(buffer, *strided)
        elif self.short_tail(index):
            type = ir.VectorType(stored(buffer.dtype), self.tail_lanes)
            value = self.first_lanes(
                self.lanes, b.load(b.bitcast(address, type.as_pointer()), align=size), type(None)
            )
        elif self.is_plain(buffer, index):
            value = b.load(address, align=size)
            if index.varying and self.mask:
                value = b.select(self.mask, value, value.type(None))
        else:
            type, mask = ir.VectorType(stored(buffer.dtype), self.lanes), self.mask or self.vector(I1(1))
            action = "load" if index.op == "ramp" else "gather"
            value = self.masked_load(action, type, address, size, mask)
        if buffer.dtype == BOOL:
            return b.icmp_unsigned("!=", value, value.type(None))
        return b.sext(value, like(value.type, I64)) if buffer.dtype == "int32" else value

    def load_reversed(self, buffer: Buffer, highest: Expr) -> Any:
        """A plain load and a shuffle, which is several times as fast as a gather."""
        order = range(self.lanes - 1, -1, -1)
        mask, self.mask = self.mask, self.mask and self.shuffled(self.mask, self.mask, order)
        value = self.load(buffer, tree.ramp(highest - (self.lanes - 1)))
        self.mask = mask
        return self.shuffled(value, value, order)

    def store(self, buffer: Buffer, index: Expr, value: Any) -> None:
        b, address, size = self.ir, self.address(buffer, index), np.dtype(buffer.dtype).itemsize
        value = self.vector(value) if index.varying else value
        if buffer.dtype in (BOOL, "int32"):
            value = (b.zext if buffer.dtype == BOOL else b.trunc)(
                value, like(value.type, stored(buffer.dtype))
            )
        whole_line = index.op == "ramp" and not self.mask and self.lanes * size == VECTOR_BYTES
        if whole_line and buffer in self.streamed:
            self.stream(value, address, size)
        elif buffer.size is not None and (strided := self.strided(buffer, index)):
            self.store_strided(value, *strided, size)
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
