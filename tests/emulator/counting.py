"""What a piece of work costs the host and the GPU, in numbers that need no GPU to measure."""

import gc
import sys
from pathlib import Path
from typing import NamedTuple

from emulator import driver

HERE = str(Path(__file__).parent)


class Cost(NamedTuple):
    launches: int  # of generated kernels
    library_calls: int  # routines of CuPy and cuDNN, each of which is one launch or more
    copies: int  # between the host and the GPU, and memsets
    waits: int  # calls that block until the GPU has got somewhere
    python_calls: int  # outside the emulator
    cupy_calls: int  # functions and attributes of CuPy that were used; most of the real ones are compiled


def counted(work):
    """Calls `work()`."""
    python_calls, cupy_calls, depth = 0, 0, 0

    def watch(frame, event, _):
        nonlocal python_calls, cupy_calls, depth
        if event == "call" and (depth or frame.f_code.co_filename.startswith(HERE)):
            cupy_calls, depth = cupy_calls + (not depth), depth + 1
        elif event == "call":
            python_calls += 1
        elif event == "return" and depth:
            depth -= 1

    gc.collect()  # or other plans' memory might be freed meanwhile, which waits
    now = driver.counts()
    before = type(now).from_buffer_copy(now)
    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return Cost(
        *(getattr(now, name) - getattr(before, name) for name, _ in now._fields_), python_calls, cupy_calls
    )
