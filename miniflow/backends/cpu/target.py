"""The processor that code is generated for."""

import os
from dataclasses import dataclass
from functools import cache

from miniflow.backends import cache as disk
from miniflow.core.errors import InvalidError

# What MINIFLOW_TARGET_CPU may name: LLVM's name for it, and a feature that it needs.
LEVELS = {"sse4": ("x86-64-v2", "sse4.2"), "avx2": ("x86-64-v3", "avx2"), "avx512": ("x86-64-v4", "avx512vl")}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    tile_bytes: int  # of a row of the tile that `dot` keeps in registers
    has_avx512: bool = False


@cache
def target() -> Target:
    return disk.in_background([_find], 1)[0]


def _find() -> Target:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features, chosen = llvm.get_host_cpu_features(), os.environ.get("MINIFLOW_TARGET_CPU")
    if not chosen:
        cpu, flags, has_avx512 = llvm.get_host_cpu_name(), features.flatten(), features.get("avx512vl")
    elif chosen in (possible := [name for name, (_, needed) in LEVELS.items() if features.get(needed)]):
        cpu, flags, has_avx512 = LEVELS[chosen][0], "", chosen == "avx512"
    else:
        raise InvalidError(
            f"on this processor MINIFLOW_TARGET_CPU can be one of {possible}, but is {chosen!r}"
        )
    # Six rows of these fill 24 of the 32 registers of AVX-512 or NEON, and 12 of the 16 of AVX2.
    return Target(llvm.get_process_triple(), cpu, flags, 256 if has_avx512 else 64, bool(has_avx512))
