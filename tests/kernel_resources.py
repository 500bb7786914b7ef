"""What CUDA kernels take of a GPU, by the log of NVRTC's assembler. It needs CuPy and NVRTC, but no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import miniflow as mf
from miniflow.backends import cache
from miniflow.backends.cuda.nvrtc import PRELUDE


class Resources(NamedTuple):
    registers: int  # of a thread
    spilled: int  # bytes of them, stored to memory
    stack: int  # bytes of a thread's local memory
    shared: int  # bytes of a thread block


def sources_of(program, fetches):
    """The C++ of each different kernel of a run. It needs a CUDA device, which may be the emulator."""
    code = mf.Executor("cuda").explain(program, fetches, "code")
    return [*dict.fromkeys(part.strip() for part in re.split(r"^# .*\n", code, flags=re.MULTILINE)[1:])]


def resources(nvrtc, sources, target="sm_90"):
    """For each source, the most that one of its kernels takes. `nvrtc` is the real `cupy.cuda.nvrtc`."""

    def log_of(source):
        program = nvrtc.createProgram(PRELUDE + source, "kernel.cu", (), ())
        try:
            options = f"--gpu-architecture={target}", "--std=c++17", "-w", "--ptxas-options=-v"
            nvrtc.compileProgram(program, options)
            return nvrtc.getProgramLog(program).encode()
        finally:
            nvrtc.destroyProgram(program)

    def measure(source):
        key = cache.key("ptxas log", str(nvrtc.getVersion()), target, PRELUDE, source)
        log = cache.fetch(key, lambda: log_of(source)).decode()
        assert "bytes spill stores" in log, log
        units = "registers", "bytes spill stores", "bytes stack frame", "bytes smem"
        return Resources(*(max(map(int, re.findall(rf"(\d+) {unit}", log)), default=0) for unit in units))

    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(measure, sources)]
