"""`python -m benchmarks.peak` prints the CPU's float32 FLOP/s in independent FMA chains, on all threads."""

import timeit

import numpy as np

import miniflow as mf
from miniflow import jit
from miniflow.jit import In, Out, lanes

# Twelve chains keep AVX-512's two FMA units busy. On AVX2 each takes two registers, and only six fit.
CHAINS, STEPS, SHAPE = (6, 12), 1024, (2048, 64)


@mf.op
def fma_chains(x: mf.Variable, count: int) -> mf.Variable:
    return x.like()


@jit.per_row
def chains(x: In, out: Out, twelve: bool):
    for column in lanes(len(x)):
        v = x[column]
        a, b, c, d, e, f = v + 1.0, v + 2.0, v + 3.0, v + 4.0, v + 5.0, v + 6.0
        g, h, i, j, k, m = v - 1.0, v - 2.0, v - 3.0, v - 4.0, v - 5.0, v - 6.0
        for _ in range(STEPS):
            a, b, c, d, e, f = a * v + v, b * v + v, c * v + v, d * v + v, e * v + v, f * v + v
            if twelve:
                g, h, i, j, k, m = g * v + v, h * v + v, i * v + v, j * v + v, k * v + v, m * v + v
        out[column] = a + b + c + d + e + f + g + h + i + j + k + m


@jit.kernel(fma_chains)
def kernel(ctx: jit.Context) -> None:
    chains(ctx.input("X"), ctx.output("Out"), ctx.attr("count") == 12)


def flops(count: int) -> float:
    with mf.Program() as program:
        out = fma_chains(mf.data("x", [-1, SHAPE[1]]), count)
    executor, x = mf.Executor(), np.full(SHAPE, 0.5, np.float32)
    seconds = min(timeit.repeat(lambda: executor.run(program, {"x": x}, [out]), number=1, repeat=20))
    return 2 * count * STEPS * x.size / seconds


if __name__ == "__main__":
    print(max(map(flops, CHAINS)))
