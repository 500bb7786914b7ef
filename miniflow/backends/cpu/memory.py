"""LLVM instructions for loads and stores, of scalars and of vectors under a mask."""

from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.backends.cpu.intrinsics import VECTOR_BYTES
from miniflow.backends.cpu.values import I1, I8, I32, I64, TYPES, Values, like, mangled
from miniflow.jit import tree
from miniflow.jit.tree import BOOL, Buffer, Expr


def stored(dtype: str) -> Any:
    return I8 if dtype == BOOL else TYPES[dtype]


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

    def first_lanes(self, count: int, *vectors: Any) -> Any:
        have = vectors[0].type.count
        picks = ir.VectorType(I32, count)([I32(min(lane, have)) for lane in range(count)])
        return self.ir.shuffle_vector(*vectors, picks)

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

    def load(self, buffer: Buffer, index: Expr) -> Any:
        if index.descends:
            return self.load_reversed(buffer, index.args[0] - index.args[1].args[0])
        b, address, size = self.ir, self.address(buffer, index), np.dtype(buffer.dtype).itemsize
        if self.short_tail(index):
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
            value = self.masked(action, type, address, type, address, I32(size), mask, type(None))
            # Or LLVM merges the load into a later `select` on its mask, even past a store to its memory.
            b._insert(value := ir.Instruction(b.block, type, "freeze", [value]))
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
                value, like(value.type, stored(buffer.dtype))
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
