"""Generated bodies give the answers of plain Python.

Floats are small multiples of 1/16, so no order of addition and neither float type rounds them.
"""

import contextlib
import itertools
import math
import random
import re

import numpy as np
import pytest
from fuzzing import FUZZ, seeds, tally
from numpy.testing import assert_array_equal

import miniflow as mf
from miniflow import jit
from miniflow.core.errors import CompileError
from miniflow.jit.derive import NotDerivedError
from miniflow.jit.standard import copy

KINDS = ("per_element", "per_row", "per_sequence") * 2  # the bodies of one plan
HELPERS = """
@helper
def clamp(value, limit=32):
    return min(max(value, -limit), limit)

@helper
def ordered(a, b):
    if a > b:
        a, b = b, a
    return a, b

@helper
def count_below(value, steps):
    count = 0
    for step in range(steps):
        if step < value:
            count += 1
    return count
"""
# In a template, F stands for a float, I for an integer, B for a bool, N for any of them, and X for an input.
TEMPLATES = {
    "F": "(F + N); (N - F); (X * X); (X * (I % 5)); (I / 4); (-F); abs(F); min(N, F); max(I, 2.5, F); "
    "(F if B else N); (N if N else F); (F or N); (N and F); clamp(F, limit=3); ordered(F, F)[1]; (X ** 2); "
    "(B * 0.5); min(I, 1.5); float(I)",
    "I": "(I + I); (B - I); (B + B); (I % 7 * (I % -5)); (I // 3); (I // -2); (I % (abs(I) + 1)); (I & I); "
    "(I // (I or 2)); (I | B); (I ^ I); (I >> (I & 3)); ((I % 9) << (I % 4)); int(N); int(floor(F)); (-B); "
    "abs(I); min(I, I); max(B, I); (I if B else B); (I and I); count_below(N, 3); ((I % 4) ** 3)",
    "B": "(N < N); (N >= N); (I == N); (F != I); (N < N <= N); (not N); (B and B); (B or B); "
    "(B ^ B); bool(N)",
}
ELEMENT = ("{v}[{i}]",)
# Ways to run along views: how far, and how to reach element i of view v on the way.
ROW_PATHS = [
    ("len(x)", ELEMENT),
    ("x.size", (*ELEMENT, "{v}[x.size - 1 - {i}]")),
    ("len(x[1:])", (*ELEMENT, "{v}[1:][{i}]", "{v}[{i} + 1]")),
    ("len(x[2:19])", ("{v}[2:][{i}]", "{v}[1:30][1:][{i}]")),
    ("x.size // 2", ("{v}[2 * {i}]", "{v}[2 * {i} + 1]")),
    ("x.size // 2", (*ELEMENT, "{v}[{i} + x.size // 2]", "{v}[2 * {i}]")),
]
SEQUENCE_PATHS = [
    ("x.size", ELEMENT),
    ("len(x)", ("{v}[{i}, 0]", "{v}.row({i})[x.width - 1]")),
    ("len(x[1:])", ("{v}[1:][{i}, 0]", "{v}[{i}, x.width // 2]", "{v}[1:, :1][{i}, 0]")),
    ("len(x.row(t))", ("{v}.row(t)[{i}]",)),
    ("len(x.row(t)[1:])", ("{v}.row(t)[{i}]", "{v}.row(t)[1:][{i}]", "{v}.row(t)[{i} + 1]")),
    ("x.width // 2", ("{v}.row(t)[2 * {i}]", "{v}.row(t)[2 * {i} + 1]")),
    ("x.width", ("{v}[t, {i}]", "{v}[len(x) - 1 - t, {i}]", "{v}[t * x.width + {i}]")),
]


class Writer:
    """Writes the source of one body."""

    def __init__(self, rng, kind, name):
        self.rng, self.kind, self.lines, self.depth = rng, kind, [], 1
        self.numbers = itertools.count()
        self.inputs = {"F": ["0.75", "-2.0", "scale"], "I": ["0", "3", "-5", "count"], "B": ["True"]}
        self.variables = []  # each one's name starts with its type
        self.shared = []  # in a `lanes` loop: the variables that it reduces, and how
        self.path, self.in_lanes = None, False
        if kind == "per_element":
            self.inputs["F"] += ["x"] * 4
            self.inputs["I"] += ["k"] * 4 + ["element()"]
        else:
            self.inputs["I"] += ["row()", "length()", "sequence()", "x.size"]
            self.inputs["I"] += ["position()"] * (kind == "per_row")
            self.line("spare = local(x.width)")
            self.line("for i in lanes(x.width): spare[i] = i % 3")
            self.line("for i in lanes(x.size): out[i] = x[i]")
        for type in "FIB":
            self.declare(type)
        for _ in range(3):
            self.statement() if kind == "per_element" else self.sweep()
        total = " + ".join(f"{weight} * {name}" for weight, name in enumerate(self.variables, 1))
        self.line(f"return {total}" if kind == "per_element" else f"if x.size: out[0] += {total}")
        views = "x, k" if kind == "per_element" else "x: In, k: In, out: Out"
        self.source = "\n".join([f"@{kind}", f"def {name}({views}, scale, count):", *self.lines, ""])

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, head, counter=None):
        before = self.variables, self.inputs, self.path
        self.line(head)
        self.depth, self.variables = self.depth + 1, [*self.variables]
        self.inputs = self.inputs | {"I": self.inputs["I"] + [counter] * 3 * bool(counter)}
        yield
        self.depth -= 1
        self.variables, self.inputs, self.path = before

    def element(self, view):
        n, ways, i = self.path
        odd = [
            f"({i} // 2)",
            f"(({i} + 1) % ({n}))",
            f"max({i} - 1, 0)",
            f"(({i} + {self.leaf('I', 0)}) % ({n}))",
        ]
        index = self.rng.choice(odd) if self.rng.random() < 0.15 else i
        if view == "spare":
            return (
                f"spare[{index}]"
                if n in ("x.width", "len(x[1:])" * (self.kind == "per_row"))
                else f"spare[{index} % x.width]"
            )
        return self.rng.choice(ways).format(v=view, i=index)

    def leaf(self, type, loads=0.5):
        if self.path and type != "B" and self.rng.random() < loads:
            return self.element(self.rng.choice(["x", "x", "out", "out", "spare"]) if type == "F" else "k")
        return self.rng.choice(self.inputs[type] + 3 * [name for name in self.variables if name[0] == type])

    def expression(self, type, depth=2):
        if type == "X":
            return self.element("x") if self.path else self.rng.choice(self.inputs["F"])
        type = self.rng.choice("FFIIB") if type == "N" else type
        if not depth or (type != "B" and self.rng.random() < 0.2):
            return self.leaf(type)
        template = self.rng.choice(TEMPLATES[type].split("; "))
        return re.sub("[FIBNX]", lambda slot: self.expression(slot[0], depth - 1), template)

    def small(self, type):
        return {"F": "clamp({} + 0.0)", "I": "{} % 23", "B": "{}"}[type].format(self.expression(type))

    def declare(self, type):
        name = f"{type}{next(self.numbers)}"
        if self.rng.random() < 0.25:
            self.line(f"if {self.expression('B', 1)}: {name} = {self.small(type)}")
            self.line(f"else: {name} = {self.small(type)}")
        else:
            self.line(f"{name} = {self.small(type)}")
        self.variables.append(name)

    def statements(self):
        for _ in range(self.rng.randint(1, 3 if self.depth < 3 else 2)):
            self.statement()

    def statement(self):
        rng, counter = self.rng, f"c{next(self.numbers)}"
        choices = ["declare"] + ["assign"] * 2 * bool(self.variables) + ["reduce"] * 2 * bool(self.shared)
        choices += ["store"] * 4 * bool(self.path) + ["if", "if", "range", "while"] * (self.depth < 4)
        match rng.choice(choices):
            case "declare":
                self.declare(rng.choice("FIB"))
            case "assign":
                first = rng.choice(self.variables)
                second = rng.choice([name for name in self.variables if name[0] == first[0]])
                new = self.small(first[0])
                self.line(rng.choice([f"{first} = {new}", f"{first}, {second} = {new}, {first}"]))
            case "reduce":
                name, form = rng.choice(self.shared)
                self.line(form.format(name, self.small(name[0])))
            case "store":
                target = self.element(rng.choice(["out", "out", "out", "spare"]))
                self.line(f"{target} {rng.choice(['=', '+=', '-='])} {self.small(rng.choice('FFI'))}")
            case "if":
                for head in (f"if {self.expression('B')}:", "else:")[: rng.randint(1, 2)]:
                    with self.block(head):
                        self.statements()
            case "range":
                over = rng.choice(
                    ["range(count)", "range(4, 0, -2)", "range(1, count, 2)", "(1, 4)", "range(0)"]
                )
                with self.block(f"for {counter} in {over}:", counter):
                    self.statements()
            case "while" if self.in_lanes or self.kind == "per_element":  # lanes must loop together
                self.statement()
            case "while":
                self.line(f"{counter} = 0")
                with self.block(f"while {counter} < 3 and {self.expression('B', 1)}:", counter):
                    self.statements()
                    self.line(f"{counter} += 1")

    def sweep(self):
        """A loop along the views."""
        rng, i = self.rng, f"i{next(self.numbers)}"
        n, ways = rng.choice(ROW_PATHS if self.kind == "per_row" else SEQUENCE_PATHS)
        with contextlib.ExitStack() as stack:
            if "t" in re.findall(r"\w+", ways[0]):
                stack.enter_context(self.block("for t in range(len(x)):", "t"))
            elif rng.random() < 0.2:
                stack.enter_context(self.block(f"if {self.expression('B', 1)}:"))
            self.in_lanes = rng.random() < 0.8
            start = rng.choice(["", "", "", "1, "])
            with self.block(f"for {i} in {'lanes' if self.in_lanes else 'range'}({start}{n}):", i):
                self.path = n, ways, i
                if self.in_lanes:
                    forms = ["{0} += {1}", "{0} -= {1}", "{0} = max({0}, {1})", "{0} = min({0}, {1})"]
                    reduced = [name for name in self.variables if name[0] != "B" and rng.random() < 0.5]
                    self.shared, self.variables = [(name, rng.choice(forms)) for name in reduced], []
                self.statements()
            self.shared, self.in_lanes = [], False
        if rng.random() < 0.3:
            self.statement()


class PythonView:
    """A view for plain Python, on an array of one or two axes."""

    def __init__(self, array):
        self.array, self.size, self.width = array, array.size, array.shape[-1]

    def __len__(self):
        return len(self.array)

    def row(self, index):
        return PythonView(self.array[index])

    def place(self, index):
        return divmod(index, self.width) if isinstance(index, int) and self.array.ndim == 2 else index

    def __getitem__(self, index):
        found = self.array[self.place(index)]
        return PythonView(found) if found.ndim else found.item()

    def __setitem__(self, index, value):
        self.array[self.place(index)] = value


def in_python(source, kind, x, k, offsets, numbers):
    item, out = {}, np.zeros(x.shape)
    names = {
        name: lambda name=name: item[name] for name in ("element", "row", "sequence", "position", "length")
    }
    names |= dict.fromkeys(["helper", *KINDS, "In", "Out"], lambda function: function)
    names |= {"lanes": range, "floor": math.floor, "local": lambda size: PythonView(np.empty(size))}
    exec(HELPERS + source, names)
    body = names[re.search(r"def (\w+)", source)[1]]
    if kind == "per_element":
        for item["element"], at in enumerate(np.ndindex(x.shape)):
            out[at] = body(x[at].item(), k[at].item(), *numbers)
        return out
    for sequence, (start, stop) in enumerate(itertools.pairwise(offsets)):
        parts = enumerate(range(start, stop)) if kind == "per_row" else [(0, slice(start, stop))]
        for position, part in parts:
            item.update(row=start + position, sequence=sequence, position=position, length=stop - start)
            body(*(PythonView(array[part]) for array in (x, k, out)), *numbers)
    return out


@contextlib.contextmanager
def generated_op(rng, folder):
    """Gives an op that runs any one of some new bodies; their sources and numbers; and the refusals."""
    sources = [Writer(rng, kind, f"body{number}").source for number, kind in enumerate(KINDS)]
    (path := folder / "bodies.py").write_text(text := "\n".join([HELPERS, *sources]))
    exec(compile(text, str(path), "exec"), names := vars(jit) | {"floor": math.floor, "__name__": path.stem})
    numbers, refusals = (rng.choice([0.0, -1.25, 2.5]), rng.randint(0, 4)), {}

    @mf.op
    def generated(x: mf.Variable, k: mf.Variable, number: int) -> mf.Variable:
        return x.like()

    @jit.kernel(generated)
    def launch(ctx):
        number, out = ctx.attr("number"), ctx.output("Out")
        body, inputs = names[f"body{number}"], (ctx.input("X"), ctx.input("K"))
        try:
            body(*inputs, *numbers, out=out) if body.kind == "element" else body(*inputs, out, *numbers)
        except CompileError as error:
            refusals[number] = str(error)
            copy(0.0, out=out)

    try:
        yield generated, sources, numbers, refusals
    finally:
        mf.registry.remove_op("generated")


def generated_batch(rng):
    """Its offsets, and the width of its rows."""
    width = rng.choice([1, 2, 3, 4, 7, 8, 16, 21, 37, 64])
    return [0, *itertools.accumulate(rng.sample([0, 1, 2, 3, 5, 40 if width < 8 else 0], 6))], width


def check_bodies(seed, folder, device):
    """Run one plan of generated bodies, and return the messages of those that were refused."""
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    (offsets, width), dtype = generated_batch(rng), rng.choice(mf.FLOATS)
    x, k = arrays.integers(-12, 13, (offsets[-1], width)) / 4, arrays.integers(-9, 10, (offsets[-1], width))
    with generated_op(rng, folder) as (generated, sources, numbers, refusals):
        with mf.Program() as program:
            shape = [-1, rng.choice([width, width, -1])]
            given = mf.data("x", shape, dtype, 1)
            integers = mf.layers.cast(given * 0 + mf.data("k", shape, dtype), "int64")
            outs = [generated(given, integers, number) for number in range(len(sources))]
        executor = mf.Executor(device, fuse=rng.random() < 0.7, check_bounds=rng.random() < 0.2)
        results = executor.run(program, {"x": mf.LoDTensor(x.astype(dtype), [offsets]), "k": k}, outs)
    for number, (source, kind, result) in enumerate(zip(sources, KINDS, results, strict=True)):
        if number in refusals:
            assert re.search(r"bodies.py:\d+, in ", refusals[number])
        else:
            expected = in_python(source, kind, x, k, offsets, numbers)
            assert_array_equal(result, expected, f"{dtype}, width {width}, given {numbers}:\n{source}")
    return [*refusals.values()]


def check_gradients(seed, folder, device):
    """Returns, for each of some generated bodies, whether its gradient was derived and compared.

    Inputs are multiples of 2**-16, so they seldom lie at a kink, and a small step is hardly rounded.
    """
    rng, arrays, answered = random.Random(seed), np.random.default_rng(seed), []
    offsets, width = generated_batch(rng)
    size, step = (offsets[-1], width), 2.0**-24
    x, k = (2 * arrays.integers(-(3 << 15), 3 << 15, size) + 1) / 2**16, arrays.integers(-9, 10, size)
    weights, direction = arrays.normal(size=size), arrays.integers(1, 9, size) * arrays.choice([-1, 1], size)
    feed = {"x": mf.LoDTensor(x, [offsets]), "k": mf.LoDTensor(k, [offsets]), "weights": weights}
    with generated_op(rng, folder) as (generated, sources, numbers, refusals):
        for number, (source, kind) in enumerate(zip(sources, KINDS, strict=True)):
            with mf.Program() as program:
                shape = [-1, rng.choice([width, width, -1])]
                given = mf.data("x", shape, "float64", 1)
                out = generated(given, mf.data("k", shape, "int64", 1), number)
                (d_x,) = mf.gradients(out, given, mf.data("weights", shape, "float64"))
            try:
                (gradient,) = mf.Executor(device, fuse=rng.random() < 0.7).run(program, feed, [d_x])
            except NotDerivedError as error:
                assert re.search(r"bodies.py:\d+, in .*grad_maker", str(error))
                answered.append(False)
                continue
            below, at, above = (
                in_python(source, kind, x + sign * step * direction, k, offsets, numbers)
                for sign in (-1, 0, 1)
            )
            left, right = (np.sum(weights * change) / step for change in (at - below, above - at))
            tolerance = 1e-5 * (1 + np.abs(weights * (above - below)).sum() / step)
            answered.append(number not in refusals and abs(left - right) < tolerance)
            found = pytest.approx(np.sum(np.asarray(gradient) * direction), abs=tolerance)
            assert not answered[-1] or (left + right) / 2 == found, (
                f"width {width}, given {numbers}:\n{source}"
            )
    return answered


@pytest.mark.generated
def test_gradients_on_the_cpu(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("bodies") for _ in range(2 * FUZZ)]
    answered = [check_gradients(seed, folder, "cpu") for seed, folder in enumerate(folders)]
    assert np.mean(answered) >= 0.8
    tally(count=len(folders))


@seeds(1)
def test_gradients_on_cuda(seed, tmp_path, cuda):
    assert any(check_gradients(10**6 + seed, tmp_path, cuda))


@seeds(4)
def test_on_the_cpu(seed, tmp_path):
    refusals = check_bodies(seed, tmp_path, "cpu")
    assert len(refusals) < len(KINDS) / 2, refusals


@seeds(1)
def test_on_cuda(seed, tmp_path, cuda):
    refusals = check_bodies(10**6 + seed, tmp_path, cuda)
    assert len(refusals) < len(KINDS) / 2, refusals


def test_a_shift_of_one_lane_that_made_llvm_abort(tmp_path):
    """It takes more of this seed's surroundings than a short body has."""
    assert len(check_bodies(106, tmp_path, "cpu")) < len(KINDS) / 2
