"""Random expressions of operators, indexing and methods: each gives NumPy's answer, or is refused."""

import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
from fuzzing import FUZZ, seeds, tally
from numpy.testing import assert_allclose

import miniflow as mf

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice")

RNG = np.random.default_rng(0)
VARIABLES = {
    "x": RNG.normal(size=(3, 4)),
    "y": RNG.uniform(0.5, 2, 4),
    "z": RNG.normal(size=(2, 3, 4)).astype("float32"),
    "column": RNG.uniform(0.5, 2, (3, 1)).astype("float32"),
    "i": RNG.integers(-5, 6, (3, 4)),
    "k": RNG.integers(1, 4, 4, "int32"),
}
IDS = {"ids": np.array([1, 0, 1]), "pairs": np.array([[0, 1], [1, 3]], "int32")}
CONSTANTS = [
    "2",
    "3",
    "-1",
    "0",
    "0.5",
    "-1.5",
    "np.float64(0.3)",
    "np.int64(2)",
    "np.int32(3)",
    "np.float32(2)",
]
CONSTANTS += ["np.linspace(1, 2, 4)", "np.arange(1, 4)[:, None]", "constant(np.linspace(1, 2, 4))"]
ARITHMETIC = ["+", "-", "*", "/", "//", "%", "**", "@"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
ENTRIES = [
    ":",
    ":",
    "...",
    "None",
    "0",
    "-1",
    "2",
    "-4",
    "1:",
    ":-1",
    "1:3",
    "::2",
    "::-1",
    "3:0:-2",
    "5:",
    "-9:9:3",
]
AXES = ["", "0", "-1", "axis=1", "2", "(0, -1)", "()", "keepdims=True", "-1, keepdims=True"]
SHAPES = ["-1", "-1, 2", "(2, -1)", "4, 3", "1, -1, 1", "2, 2, -1", "-1, -1", "()", "0, 4"]


@dataclass
class Expression:
    """A text in which `a` and `b` stand for its operands."""

    text: str
    operands: tuple = ()

    def __str__(self):
        return (
            f"{self.text} with " + ", ".join(f"({o})" for o in self.operands) if self.operands else self.text
        )

    def in_miniflow(self, variables):
        values = [operand.in_miniflow(variables) for operand in self.operands]
        return self.evaluate(variables | {"constant": mf.constant, "single": "float32"}, values)

    def in_numpy(self, arrays, single="float32", seen=None):
        """By miniflow's rules, a constant gives way to a float variable, and a bool counts as 0 or 1."""
        values = [operand.in_numpy(arrays, single, seen) for operand in self.operands]
        for own, other in [(0, 1), (1, 0)] * (len(values) == 2 and self.text[2] not in "&|"):
            is_constant, beside = self.operands[own].text in CONSTANTS, values[other]
            if self.operands[other].text not in CONSTANTS:
                gives_way = beside.dtype.kind == "f" if is_constant else values[own].dtype == bool
                values[own] = np.asarray(values[own], beside.dtype) if gives_way else values[own]
        if self.text in ("a // b", "a % b") and np.result_type(*values).kind == "i":
            if not np.broadcast_arrays(*values)[1].all():
                raise ZeroDivisionError
        if self.text == "a @ b" and np.result_type(*values).kind == "i":
            raise TypeError("miniflow multiplies only matrices of floats")
        with np.errstate(all="ignore"):
            result = self.evaluate(arrays | {"constant": np.array, "single": single}, values)
        if seen is not None:
            seen.append(np.asarray(result))
        return result if self.text in CONSTANTS else np.asarray(result)

    def evaluate(self, names, values):
        return eval(self.text, names | {"np": np} | dict(zip("ab", values, strict=False)))


def number(random, depth):
    """An expression whose value is not a bool."""
    if not depth:
        return Expression(random.choice([*VARIABLES]))
    pick, inner = random.choice, number(random, depth - 1)
    match pick(["arithmetic"] * 4 + ["index"] * 3 + ["reduce", "reduce", "method", "method", "mask"]):
        case "arithmetic":
            return Expression(f"a {pick(ARITHMETIC)} b", pair(random, inner, depth))
        case "index":
            entries = [pick(ENTRIES) for _ in range(pick([1, 1, 2, 2, 3]))]
            if random.random() < 0.3:
                slices = [":" if entry.lstrip("-").isdigit() else entry for entry in entries]
                entries = pick([[pick([*IDS]), *entries[1:2]], [*slices[:1], pick([*IDS, "[-1, 0]"])]])
            return Expression(f"a[{', '.join(entries)}]", (inner,))
        case "reduce":
            return Expression(f"a.{pick(['sum', 'mean', 'max', 'min'])}({pick(AXES)})", (inner,))
        case "method":
            casts = ["a.astype(single)", "a.astype(float)", "(a % 7).astype('int32')"]
            return Expression(
                pick(["-a", "abs(a)", "a.T", f"a.reshape({pick(SHAPES)})", pick(casts)]), (inner,)
            )
    return Expression(f"a {pick('+-*')} b", (*random.sample([inner, truth(random, depth - 1)], 2),))


def pair(random, one, depth):
    other = random.choice([Expression(random.choice(CONSTANTS)), number(random, random.randrange(depth))])
    return (*random.sample([one, other], 2),)


def truth(random, depth):
    if depth < 2:
        return Expression(f"a {random.choice(COMPARISONS)} b", pair(random, number(random, depth), 1))
    text = random.choice(["a & b", "a | b", "~a", "a.max(-1)", "a.min()", "a[..., ::-1]"])
    return Expression(text, tuple(truth(random, depth - 1) for _ in range(1 + text.endswith("b"))))


def draw(seed):
    """An expression, and NumPy's values of all its parts, the whole last; or None if NumPy refuses it."""
    source = random.Random(seed)
    expression = (truth if source.random() < 0.1 else number)(source, source.randint(1, 4))
    try:
        expression.in_numpy(VARIABLES | IDS, seen=(parts := []))
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        return expression, None
    return expression, parts


def build(expression, open_rows=False):
    with mf.Program() as program:
        variables = {
            name: mf.data(name, [-1, *v.shape[1:]] if open_rows else v.shape, v.dtype)
            for name, v in (VARIABLES | IDS).items()
        }
        return program, expression.in_miniflow(variables)


def run(program, fetches, **more):
    results = mf.Executor(check_bounds=True).run(program, VARIABLES | IDS | more, fetches)
    return [result.data for result in results]


@pytest.mark.generated
def test_shapes_and_dtypes_are_numpys_and_what_it_refuses_is_refused():
    refused, count = 0, 250 * FUZZ
    for seed in range(count):
        expression, parts = draw(seed)
        if parts:
            out = build(expression)[1]
            assert (out.shape, out.dtype) == (parts[-1].shape, parts[-1].dtype), str(expression)
            continue
        refused += 1
        with pytest.raises(mf.MiniflowError) as caught:
            program, out = build(expression)
            run(program, [out])
            pytest.fail(f"{expression} is answered")
        assert isinstance(caught.value, ValueError) and "out of bounds" not in str(caught.value)
    assert count / 10 < refused < count / 2
    tally("answered", count - refused)
    tally("refused", refused)


def check_slope(expression, gradients, weights, tolerance):
    """Along a random direction, unless there is a kink."""
    source, step = np.random.default_rng(0), 1e-6
    direction = {name: source.normal(size=gradient.shape) for name, gradient in gradients.items()}
    heights = []
    for distance in -step, 0, step:
        moved = {name: VARIABLES[name] + distance * direction[name] for name in gradients}
        heights.append(np.vdot(expression.in_numpy(VARIABLES | IDS | moved, "float64"), weights))
    slopes = np.diff(heights) / step
    terms = np.concatenate([(gradients[name] * direction[name]).ravel() for name in gradients])
    if np.isfinite(slopes).all() and np.isclose(*slopes, rtol=1e-4, atol=1e-5):
        slack = (tolerance + 1e-5) * (np.abs(terms).sum() + 1) + 1e-8 * abs(heights[1])
        assert abs(terms.sum() - slopes.mean()) <= slack, f"the gradient of {expression}"


@seeds(12)
def test_values_and_gradients_are_numpys(seed):
    draws = (draw(f"{seed} {attempt}") for attempt in range(100))
    expression, parts = next(
        (e, parts) for e, parts in draws if parts and all(np.isfinite(p).all() for p in parts)
    )
    wanted, weights = parts[-1], np.random.default_rng(seed).normal(size=parts[-1].shape)
    names = [name for name, value in VARIABLES.items() if value.dtype.kind == "f" == wanted.dtype.kind]

    def answer(open_rows):
        program, out = build(expression, open_rows)
        with program:
            d_out = mf.data("weights", out.shape, out.dtype if names else "float64")
            gradients = mf.gradients(out, [*map(program.var, names)], d_out) if names else []
        return run(program, [out, *gradients], weights=weights)

    try:
        got, *gradients = answer(open_rows=seed % 2)
    except mf.MiniflowError as error:  # an open size does not broadcast, and ids cannot count from its end
        assert seed % 2 and re.search("must agree|cannot reshape|-1 is outside", str(error)), (
            f"{expression}: {error}"
        )
        got, *gradients = answer(open_rows=False)
    tolerance = 1e-4 if any(part.dtype == "float32" for part in parts) else 1e-11
    assert_allclose(got, wanted, tolerance, tolerance, err_msg=str(expression), strict=True)
    if names:
        check_slope(expression, dict(zip(names, gradients, strict=True)), weights, 10 * tolerance)
