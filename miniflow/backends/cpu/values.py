"""LLVM instructions for the tree's expressions, on scalars and vectors alike."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from miniflow.backends.cpu.maths import MATHS
from miniflow.backends.cpu.target import target
from miniflow.jit.tree import BOOL, COMPARISONS, INT, Expr, is_float

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
TYPES = {BOOL: I1, "int32": I32, INT: I64, "float32": ir.FloatType(), "float64": ir.DoubleType()}
_SYMBOLS = dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True))
_CURRENT_ROUNDING = 4  # as the last argument of an AVX-512 intrinsic
_ON_INTEGERS = {"and": "and_", "or": "or_", "not": "not_", "shr": "ashr", "div": "sdiv", "rem": "srem"}


def mangled(type: Any) -> str:
    """A type as it appears in the names of LLVM's intrinsics."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{mangled(type.element)}"
    return "p0" if isinstance(type, ir.PointerType) else type.intrinsic_name


def like(model: Any, element: Any) -> Any:
    """`element`, or a vector of it if the type `model` is a vector."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


class Values:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.ir = builder
        self.lanes = 1  # of the loop that is being emitted
        self.entry = ir.IRBuilder(builder.function.entry_basic_block)
        self.registers: dict[Expr, Any] = {}  # the variables that need no cell
        self._cells: dict[tuple[str, int], Any] = {}

    def allocate(self, type: Any) -> Any:
        self.entry.position_at_start(self.entry.block)
        return self.entry.alloca(type)

    def cell(self, var: Expr, varying: bool = False) -> Any:
        """Where a mutable variable lives until LLVM promotes it to a register."""
        lanes = self.lanes if varying or var.varying else 0
        if (key := (var.value, lanes)) not in self._cells:
            type = TYPES[var.dtype]
            self._cells[key] = self.allocate(ir.VectorType(type, lanes) if lanes else type)
        return self._cells[key]

    def call(self, name: str, result: Any, *args: Any) -> Any:
        module = self.ir.module
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [a.type for a in args]), name
        )
        return self.ir.call(function, args)

    def intrinsic(self, name: str, *args: Any) -> Any:
        return self.call(f"llvm.{name}.{mangled(args[0].type)}", args[0].type, *args)

    def vector(self, value: Any) -> Any:
        if isinstance(value.type, ir.VectorType):
            return value
        type = ir.VectorType(value.type, self.lanes)
        if isinstance(value, ir.Constant):
            return type([value] * self.lanes)
        first = self.ir.insert_element(type(ir.Undefined), value, I32(0))
        return self.ir.shuffle_vector(first, first, ir.VectorType(I32, self.lanes)(None))

    def constant(self, model: Any, number: Any) -> Any:
        return self.vector(model.element(number)) if isinstance(model, ir.VectorType) else model(number)

    def lane_numbers(self, type: Any) -> Any:
        return ir.VectorType(type, self.lanes)([type(lane) for lane in range(self.lanes)])

    def any(self, mask: Any) -> Any:
        return self.call(f"llvm.vector.reduce.or.{mangled(mask.type)}", I1, mask)

    def value(self, expr: Expr) -> Any:
        if expr.op == "const":
            return TYPES[expr.dtype](expr.value)
        if expr.op == "var":
            return self.registers[expr] if expr in self.registers else self.ir.load(self.cell(expr))
        args = [self.value(arg) for arg in expr.args]
        if expr.varying:
            args = [self.vector(arg) for arg in args]
        if expr.op == "ramp":
            return self.ir.add(args[0], self.lane_numbers(I64))
        if expr.op == "select":
            return self.ir.select(*args)
        if expr.op == "cast":
            return self.cast(args[0], expr.args[0].dtype, expr.dtype)
        return self.apply(expr.op, expr.args[0].dtype, *args)

    def cast(self, value: Any, source: str, target: str) -> Any:
        type = like(value.type, TYPES[target])
        if target == BOOL:
            return self.apply("ne", source, value, self.constant(value.type, 0))
        if is_float(source) and is_float(target):
            return (self.ir.fpext if target == "float64" else self.ir.fptrunc)(value, type)
        if is_float(source):
            return self._saturated(value, type)
        if is_float(target):
            return (self.ir.uitofp if source == BOOL else self.ir.sitofp)(value, type)
        return self.ir.zext(value, type)

    def _saturated(self, x: Any, type: Any) -> Any:
        """A float as an int64. LLVM's own `fptosi.sat` goes lane by lane."""
        b, result = self.ir, self.constant(type, 0)  # for NaN
        cases = (
            (">", -(2.0**63), b.fptosi(x, type)),
            ("<=", -(2.0**63), self.constant(type, -(2**63))),
            (">=", 2.0**63, self.constant(type, 2**63 - 1)),
        )
        for symbol, bound, value in cases:
            result = b.select(b.fcmp_ordered(symbol, x, self.constant(x.type, bound)), value, result)
        return result

    def apply(self, op: str, dtype: str, *args: Any) -> Any:
        if is_float(dtype):
            return self._on_floats(op, dtype, *args)
        b, x = self.ir, args[0]
        if op in _SYMBOLS:
            return b.icmp_signed(_SYMBOLS[op], *args)
        if op in ("min", "max"):
            return self.intrinsic(f"s{op}", *args)
        if op == "abs":
            return self.intrinsic("abs", x, I1(0))
        if op == "not":
            return b.xor(x, self.constant(x.type, 1))
        if op == "neg":
            return b.sub(self.constant(x.type, 0), x)
        if op in ("shl", "shr"):
            if getattr(x.type, "count", 0) == 1:  # LLVM aborts on some shifts of a one-lane vector on x86
                return self.vector(self.apply(op, dtype, *(b.extract_element(arg, I32(0)) for arg in args)))
            args = x, b.and_(args[1], self.constant(x.type, 63))
        if op in ("div", "rem"):  # these two cases would trap
            zero, minus_one, lowest = (self.constant(x.type, n) for n in (0, -1, -(2**63)))
            overflows = b.and_(b.icmp_signed("==", x, lowest), b.icmp_signed("==", args[1], minus_one))
            traps = b.or_(b.icmp_signed("==", args[1], zero), overflows)
            args = x, b.select(traps, self.constant(x.type, 1), args[1])
        return getattr(b, _ON_INTEGERS.get(op, op))(*args)

    def _on_floats(self, op: str, dtype: str, *args: Any) -> Any:
        b, x = self.ir, args[0]
        if op in _SYMBOLS:
            return (b.fcmp_unordered if op == "ne" else b.fcmp_ordered)(_SYMBOLS[op], *args)
        if op in ("add", "sub", "mul", "div"):
            return getattr(b, f"f{op}")(*args, flags=["contract"])
        if op == "fmod":
            return b.frem(*args)
        if op == "neg":
            return b.fneg(x)
        if op in ("min", "max"):
            best = b.select(b.fcmp_ordered(">" if op == "max" else "<", *args), *args)
            return b.select(b.fcmp_unordered("uno", x, x), x, best)
        if op in ("exp2i", "logb"):
            return self._exponent(op, np.finfo(dtype), x)
        if op == "scalb":
            return self._scalb(np.finfo(dtype), *args)
        if op in MATHS:
            return self.math(op, dtype, x)
        if op == "libm_erf":
            return self._by_lane("erf", x)
        return self.intrinsic("fabs" if op == "abs" else op.removeprefix("libm_"), *args)

    def math(self, name: str, dtype: str, x: Any) -> Any:
        raise NotImplementedError

    def _exponent(self, op: str, info: np.finfo, x: Any) -> Any:
        b, bits = self.ir, like(x.type, ir.IntType(info.bits))
        shift, bias = self.constant(bits, info.nmant), info.maxexp - 1
        if op == "logb":
            return b.sitofp(b.sub(b.lshr(b.bitcast(x, bits), shift), self.constant(bits, bias)), x.type)
        in_low_bits = b.fadd(x, self.constant(x.type, 2.0**info.nmant + bias))
        return b.bitcast(b.shl(b.bitcast(in_low_bits, bits), shift), x.type)

    def _scalb(self, info: np.finfo, x: Any, n: Any) -> Any:
        """AVX-512 has an instruction. Elsewhere two steps give the same bits, also where they underflow."""
        b, lanes = self.ir, getattr(x.type, "count", 1)
        if target().has_avx512 and lanes * info.bits == 512:
            name = f"llvm.x86.avx512.mask.scalef.p{'s' if info.bits == 32 else 'd'}.512"
            return self.call(name, x.type, x, n, x, ir.IntType(lanes)(-1), I32(_CURRENT_ROUNDING))
        half = self.intrinsic("rint", b.fmul(n, self.constant(n.type, 0.5)))
        first, second = (self._exponent("exp2i", info, part) for part in (half, b.fsub(n, half)))
        return b.fmul(b.fmul(x, first), second)

    def _by_lane(self, name: str, x: Any) -> Any:
        if not isinstance(x.type, ir.VectorType):
            return self.call(name, x.type, x)
        for lane in map(I32, range(self.lanes)):
            x = self.ir.insert_element(x, self._by_lane(name, self.ir.extract_element(x, lane)), lane)
        return x

    def reduce(self, op: str, dtype: str, vector: Any) -> Any:
        """Combine the lanes pairwise, in a fixed order."""
        if not (half := vector.type.count // 2):
            return self.some_lanes(vector, 0, 1)
        combined = self.apply(op, dtype, *(self.some_lanes(vector, start, half) for start in (0, half)))
        return self.reduce(op, dtype, combined) if half > 1 else combined

    def some_lanes(self, vector: Any, start: int, count: int) -> Any:
        """A single lane comes as a scalar: LLVM 22 can abort while it optimises a shuffle into one lane."""
        if count == 1:
            return self.ir.extract_element(vector, I32(start))
        picks = ir.VectorType(I32, count)([I32(start + lane) for lane in range(count)])
        return self.ir.shuffle_vector(vector, vector, picks)
