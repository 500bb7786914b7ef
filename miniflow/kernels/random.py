"""Kernels for random ops. Random bits are a hash of (seed, index), so they need no order and no storage."""

from math import cos, log, sqrt, tau

import numpy as np

from miniflow import jit
from miniflow.core.dtypes import DTYPES
from miniflow.distributed.world import world
from miniflow.jit import element, finfo
from miniflow.ops import random as ops
from miniflow.ops.collective import c_sync_state

WORD = 0xFFFFFFFF


@jit.helper
def stir(word: int, shift: int, multiplier: int) -> int:
    """One round on 32 bits. Multipliers are odd and below 2**31, so that no product overflows."""
    return (word ^ word >> shift) * multiplier & WORD


@jit.helper
def mix(word: int) -> int:
    stirred = stir(stir(word & WORD, 16, 0x21F0AAAD), 15, 0x735A2D97)
    return stirred ^ stirred >> 15


@jit.helper
def random_word(seed: int, index: int) -> int:
    """A number in [0, 2**32), best in its high bits. The two keys do not change within a loop."""
    first_key = mix(seed ^ mix(seed >> 32))
    second_key = mix(seed >> 32 ^ first_key)
    word = stir((index ^ first_key) & WORD, 16, 0x21F0AAAD) ^ second_key ^ index >> 32 & WORD
    return stir(stir(word, 15, 0x735A2D97), 15, 0x7FEB352D)


def seed_of(ctx: jit.Context) -> tuple[jit.Tensor, int]:
    """An op's Seed, and the bits to flip in it.

    Ranks that train one model have the same seed. Each flips other bits, so that their draws differ.
    """
    together = ctx.operations[0].op is c_sync_state
    return ctx.input("Seed").reshape(), world().rank << 40 if together else 0


@jit.per_element
def drop(x: float, seed: int, flips: int, threshold: int, scale: float) -> float:
    return 0.0 if random_word(seed ^ flips, element()) < threshold else x * scale


@jit.kernel(ops.dropout)
def dropout(ctx: jit.Context) -> None:
    x, probability = ctx.input("X"), ctx.attr("dropout_prob")
    if ctx.is_test or probability == 0:
        ctx.alias("Out", x)
    else:
        scale = 1 / (1 - probability) if probability < 1 else 0.0
        drop(x, *seed_of(ctx), round(probability * 2**32), scale, out=ctx.output("Out"))


@jit.helper
def fraction(seed: int, index: int, step: float) -> float:
    """A number in [0, 1), with as many random bits as the float type holds. It takes two indices.

    `step` is the float type's spacing below 1. As a constant, it would make the result float64.
    """
    word = random_word(seed, index)
    return (word >> 8 if finfo().bits == 32 else word << 21 | random_word(seed, index + 1) >> 11) * step


@jit.per_element
def uniform(seed: int, flips: int, step: float, low: float, high: float, last: float) -> float:
    share = fraction(seed ^ flips, 2 * element(), step)
    return max(min(low * (1.0 - share) + high * share, last), low)  # rounding may pass either end


@jit.per_element
def normal(seed: int, flips: int, step: float, mean: float, std: float) -> float:
    """By the Box-Muller transform."""
    radius = sqrt(-2.0 * log(1.0 - fraction(seed ^ flips, 4 * element(), step)))
    return mean + std * radius * cos(tau * fraction(seed ^ flips, 4 * element() + 2, step))


@jit.per_element
def randint(seed: int, flips: int, low: int, choices: int) -> int:
    """`choices` times a fraction of 64 bits, which is too fine to favour any of them."""
    high_word = random_word(seed ^ flips, 2 * element())
    low_word = random_word(seed ^ flips, 2 * element() + 1)
    return low + (high_word * choices + (low_word * choices >> 32) >> 32)


@jit.kernel(ops.uniform_like, DTYPES)
def uniform_like(ctx: jit.Context) -> None:
    out, low, high = ctx.output("Out"), ctx.attr("low"), ctx.attr("high")
    last = float(np.nextafter(np.array(high, out.dtype), -np.inf, dtype=out.dtype))
    uniform(*seed_of(ctx), float(np.finfo(out.dtype).epsneg), low, high, last, out=out)


@jit.kernel(ops.normal_like, DTYPES)
def normal_like(ctx: jit.Context) -> None:
    out = ctx.output("Out")
    normal(*seed_of(ctx), float(np.finfo(out.dtype).epsneg), ctx.attr("mean"), ctx.attr("std"), out=out)


@jit.kernel(ops.randint_like, DTYPES)
def randint_like(ctx: jit.Context) -> None:
    randint(*seed_of(ctx), ctx.attr("low"), ctx.attr("high") - ctx.attr("low"), out=ctx.output("Out"))
