"""Kernels for random ops. Random bits are a hash of (seed, index), so they need no order and no storage."""

from miniflow import jit
from miniflow.distributed.world import world
from miniflow.jit import element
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


@jit.per_element
def drop(x: float, seed: int, rank: int, threshold: int, scale: float) -> float:
    return 0.0 if random_word(seed ^ rank << 40, element()) < threshold else x * scale


@jit.kernel(ops.dropout)
def dropout(ctx: jit.Context) -> None:
    x, probability = ctx.input("X"), ctx.attr("dropout_prob")
    if ctx.is_test or probability == 0:
        ctx.alias("Out", x)
    else:
        scale = 1 / (1 - probability) if probability < 1 else 0.0
        # Ranks that train one model share the seed, but must not share masks.
        together = ctx.operations[0].op is c_sync_state
        seed, rank = ctx.input("Seed").reshape(), world().rank if together else 0
        drop(x, seed, rank, round(probability * 2**32), scale, out=ctx.output("Out"))
