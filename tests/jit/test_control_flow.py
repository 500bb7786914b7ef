"""Jumps and iterables give the answers of plain Python."""

import itertools
import random

import numpy as np
import pytest
from fuzzing import seeds
from numpy.testing import assert_array_equal
from support import throwaway_op, value_and_grads

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, Out, lanes

WIDTH = 11
ITERABLES = [
    "{i} in range(n)",
    "{i} in range(len(x))",
    "{i} in reversed(range(n))",
    "{i} in reversed(range(1, n + 3, 3))",
    "{i} in reversed(range(7, max(n, 0), -2))",
    "{i} in (2, 0, 5)",
    "{i} in reversed((1, 4))",
    "{i}, {v} in enumerate(x)",
    "{i}, {v} in enumerate(reversed(x[2:6]), n)",
    "{i}, {v} in enumerate(range(9, max(n, 1), -3), start=1)",
    "{i}, {v} in enumerate(reversed(range(n)))",
    "{i}, {v} in enumerate((0.5, n))",
]


class Writer:
    """Writes a function of `x`, `n` and `a`. Every statement leaves its mark on the integer `h`."""

    def __init__(self, rng, head, result, whiles):
        self.rng, self.result, self.whiles, self.numbers = rng, result, whiles, itertools.count()
        self.lines = [head, "    h, f = 1, 0.0", *self.block(1, ["n", "a"], False, 3), f"    return {result}"]

    def condition(self, names):
        name, k = self.rng.choice(names), self.rng.randint(2, 4)
        return self.rng.choice(
            [f"(h + int({name})) % {k} == 0"] * 4 + [f"x[h % {WIDTH}] > {name}", "True", "0"]
        )

    def block(self, depth, names, in_loop, least=1):
        rng, names, lines = self.rng, [*names], []
        for _ in range(rng.randint(least, least + 2)):
            lines += self.statement(depth, names, in_loop)
        if depth > 1 and rng.random() < 0.2:
            lines.append("    " * depth + self.jump(in_loop))
        return lines

    def jump(self, in_loop):
        returns = [f"return {self.result}", f"return {self.result.replace('f', '3')}"]
        return self.rng.choice(returns + ["break", "continue"] * 3 * in_loop)

    def statement(self, depth, names, in_loop):
        rng, pad, number = self.rng, "    " * depth, next(self.numbers)
        i, v, name = f"i{number}", f"v{number}", rng.choice(names)
        match rng.choice(
            ["mark", "name", "jump"] + ["if", "for", "for", "while", "either"] * (depth < 3 + (number < 8))
        ):
            case "mark":
                return [f"{pad}h, f = (3 * h + int({name}) + {number}) % 101, f + {name} / 4"]
            case "name":
                names.append(v)
                return [f"{pad}{v} = x[h % {WIDTH}] + {name}"]
            case "jump":
                return [f"{pad}if {self.condition(names)}: {self.jump(in_loop)}", f"{pad}h += 1"]
            case "either":  # only the branch that goes on gives the name a value
                lines = [f"{pad}if {self.condition(names)}: {v} = h % 7", f"{pad}else: {self.jump(in_loop)}"]
                names.append(v)
                return lines
            case "if":
                then, otherwise = (self.block(depth + 1, names, in_loop) for _ in range(2))
                return [f"{pad}if {self.condition(names)}:", *then, f"{pad}else:", *otherwise]
            case "while" if self.whiles:
                test = rng.choice(["True", f"x[{i} + {WIDTH - 3}] < 9"])  # past the end, but for the `break`
                head = [f"{pad}{i} = 0", f"{pad}while {test}:", f"{pad}    {i} += 1"]
                return [*head, f"{pad}    if {i} > 2: break", *self.block(depth + 1, [*names, i], True)]
        over = rng.choice(ITERABLES)
        inner = [*names, i, v] if "{v}" in over else [*names, i]
        return [f"{pad}for {over.format(i=i, v=v)}:", *self.block(depth + 1, inner, True)]


BODY = """
@per_row
def body(x: In, out: Out, n):
    for j in lanes(len(x)):
        out[j] = j
        if x[j] < -2:
            continue
        h, f = across(x, n, j)
        out[j] = h + f
    for j in range(len(x)):
        out[j] += along(x, n, j)
        if x[j] > 2:
            return
    out[0] = -1
"""


def generated(rng, folder, whiles):
    """A kernel with new helpers, the same in plain Python, and their source."""
    helpers = ("def across(x, n, a):", "h, f", False), ("def along(x, n, a):", "h + f", whiles)
    text = "".join("\n".join(["@helper", *Writer(rng, *helper).lines, ""]) for helper in helpers) + BODY
    (path := folder / "flow.py").write_text(text)
    exec(compile(text, str(path), "exec"), compiled := vars(jit) | {"__name__": path.stem})
    plain = dict.fromkeys(["helper", "per_row", "In", "Out"], lambda function: function) | {"lanes": range}
    exec(text, plain)
    n = rng.randint(0, 5)

    def in_python(x):
        result = np.empty_like(x)
        for row, out in zip(x.tolist(), result, strict=True):
            plain["body"](row, out, n)
        return result

    return lambda x, out: compiled["body"](x, out, n), in_python, f"n = {n}:\n{text}"


def check_generated(seed, folder, device):
    kernel, in_python, text = generated(random.Random(seed), folder, True)
    x = np.random.default_rng(seed).integers(-12, 13, (20, WIDTH)) / 4
    assert_array_equal(run(kernel, x, device, check_bounds=bool(seed % 2)), in_python(x), text)


@seeds(3)
def test_generated_gradients(seed, tmp_path):
    kernel, in_python, text = generated(random.Random(seed), tmp_path, False)
    x, weights, direction = np.random.default_rng(seed).uniform(-3, 3, (3, 6, WIDTH))
    with throwaway_op(kernel) as op:
        _, gradient = value_and_grads(op, x, seed=weights, device="interpreter" if seed % 3 else "cpu")
    slope = np.sum(weights * (in_python(x + 1e-8 * direction) - in_python(x))) / 1e-8
    assert np.sum(gradient * direction) == pytest.approx(slope, 1e-4, 1e-3), text


def run(declare, x, device="cpu", shape=None, lod=(), **options):
    with throwaway_op(declare) as op, mf.Program() as program:
        out = op(mf.data("x", shape or [-1, *x.shape[1:]], x.dtype, len(lod)))
        return np.asarray(mf.Executor(device, **options).run(program, {"x": mf.LoDTensor(x, lod)}, [out])[0])


@seeds(3)
def test_generated_on_the_cpu(seed, tmp_path):
    check_generated(seed, tmp_path, "cpu")


@seeds(8)
def test_generated_on_the_interpreter(seed, tmp_path):
    check_generated(10**3 + seed, tmp_path, "interpreter")


@seeds(1)
def test_generated_on_cuda(seed, tmp_path, cuda):
    check_generated(10**6 + seed, tmp_path, cuda)


@jit.per_element
def clipped(x):
    if x < 0:
        return 0
    for limit in (1, 2):
        if x < limit:
            return limit / 4
    return x


def test_a_body_returns_early_with_numbers_of_several_types(device):
    x = np.array([-1, 0.5, 1.5, 2.5] * 5, "float32")
    assert run(lambda x, out: clipped(x, out=out), x, device).tolist() == [0, 0.25, 0.5, 2.5] * 5


@jit.helper
def steps_to_reach(limit):
    for step in range(2**62):
        if step * step >= limit:
            return step
    return -1


@jit.per_sequence
def roots(x: In, out: Out):
    for t, value in enumerate(x):
        out[t] = steps_to_reach(value)


def test_a_jump_ends_its_loop_at_once(device):
    assert run(roots, np.array([0, 9, 10]), device, lod=[[0, 2, 2, 3]]).tolist() == [0, 3, 4]


@jit.per_row
def by_head(x: In, out: Out):
    heads, width = x.shape
    for h in range(heads):
        for j in lanes(width):
            out[h, j] = x[heads - 1 - h, j] + x[h, 0]


@jit.per_sequence
def by_row_and_head(x: In, out: Out):
    for t, row in enumerate(x):
        for h in lanes(x.shape[1]):
            for j in range(x.shape[2]):
                out[t, h, j] = row[x.shape[1] - 1 - h, j] + x[t, h, 0]


@pytest.mark.parametrize(("body", "shape"), [(by_head, [-1, 3, 5]), (by_row_and_head, [-1, 3, -1])])
def test_a_row_takes_an_index_for_each_axis(body, shape, device):
    x = np.arange(60.0).reshape(4, 3, 5)
    assert_array_equal(run(body, x, device, shape, [[0, 1, 4]]), x[:, ::-1] + x[:, :, :1])


def breaks_lanes(x: In, out: Out):
    for j in lanes(len(x)):
        if x[j] > 0:
            break


def returns_from_lanes(x: In, out: Out):
    for _ in lanes(len(x)):
        for _ in range(3):
            return


def leaves_a_while_in_lanes(x: In, out: Out):
    for j in lanes(len(x)):
        while True:
            if x[j] > 0:
                break


def sometimes_returns(x: In, out: Out):
    if x[0] > 0:
        return 1.0
    return None


def reverses_lanes(x: In, out: Out):
    for j in reversed(lanes(len(x))):
        out[j] = 0


def has_an_else(x: In, out: Out):
    for j in range(len(x)):
        out[j] = 0
    else:
        out[0] = 1


def has_too_many_indices(x: In, out: Out):
    out[0, 0, 0] = 0


def passes_an_axis(x: In, out: Out):
    out[0] = x[0, 3]


def reads_what_a_jump_skipped(x: In, out: Out):
    for j in (0, 1):
        if x[j] == 0:
            continue
        found = j
    out[0] = found


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        (breaks_lanes, 3, "`break` cannot leave a `lanes` loop"),
        (returns_from_lanes, 3, "`return` cannot leave a `lanes` loop"),
        (leaves_a_while_in_lanes, 2, "all lanes must leave a `while` together"),
        (sometimes_returns, 3, "every path must return as many numbers"),
        (reverses_lanes, 1, "no order to reverse"),
        (has_an_else, 1, "the `else` of a loop"),
        (has_too_many_indices, 1, "this has 2 and got 3"),
        (passes_an_axis, 1, "index 3 is out of bounds for size 3"),
        (reads_what_a_jump_skipped, 5, "'found' is read before it has a value"),
    ],
)
def test_refusals_give_the_line(body, line, message):
    place = f"test_control_flow.py:{body.__code__.co_firstlineno + line}, in {body.__name__}"
    with pytest.raises(mf.MiniflowError, match=f"{place}: .*{message}"):
        run(jit.per_row(body), np.zeros((2, 2, 3)), check_bounds=True)


def test_a_masked_load_stays_before_a_store_to_its_memory(tmp_path):
    test_generated_gradients(105, tmp_path)
