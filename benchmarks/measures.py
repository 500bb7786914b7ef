"""What can be measured of a step. Less is better."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Step = Callable[[], Sequence[Any]]

WARM_UP, SAMPLE, TOTAL = 0.05, 0.01, 0.25  # seconds


@dataclass(frozen=True)
class Measure:
    take: Callable[[Step, int, Callable[[], object]], float]  # (step, cycle, synchronize)
    show: Callable[[float], str]
    isolated: bool = False  # does each form need a process that has run no other?


def _seconds(step: Step, cycle: int, synchronize: Callable[[], object]) -> float:
    """The median of at least three samples, each the mean step of whole cycles."""

    def sample(steps: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        return (time.perf_counter() - start) / steps

    def samples(steps: int, count: int, seconds: float) -> list[float]:
        taken: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(taken) < count or time.perf_counter() < deadline:
            taken.append(sample(steps))
        return taken

    gc.freeze()  # so that collections do not walk what importing and compiling left behind
    estimate = min(samples(cycle, 1, WARM_UP))
    median = statistics.median(samples(cycle * max(1, int(SAMPLE / (estimate * cycle))), 3, TOTAL))
    gc.unfreeze()
    return median


def _show_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _peak_bytes(step: Step, cycle: int, synchronize: Callable[[], object]) -> float:
    """How far resident memory rises during one cycle. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water_mark()
    for _ in range(cycle):
        step()
    return high_water_mark() - before


def high_water_mark() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


TIME = Measure(_seconds, _show_seconds)
MEMORY = Measure(_peak_bytes, lambda size: f"{size / 1e6:.1f} MB", isolated=True)
