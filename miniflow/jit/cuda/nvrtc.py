"""Machine code for kernels: compiled by NVRTC once, kept on disk, and loaded once for each GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from miniflow.core.cuda import Gpu
from miniflow.core.errors import CompileError, DeviceError
from miniflow.jit import cache

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text("utf-8")

_modules: dict[tuple[Gpu, str], Any] = {}


def build(nvrtc: Any, source: str, target: str) -> bytes:
    """A cubin for a target such as sm_90, or PTX for one such as compute_90.

    `cupy.RawModule` is not used, because it flushes subnormal numbers to zero and the CPU does not.
    """
    program = nvrtc.createProgram(PRELUDE + source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={target}", "--std=c++17", "-w"))
        return nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise CompileError(f"NVRTC failed with {error}:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _toolchain(gpu: Gpu) -> tuple[str, str]:
    """NVRTC's version, and the target for this GPU. One that NVRTC does not know gets PTX."""
    cuda = gpu.xp.cuda
    try:
        version, known = cuda.nvrtc.getVersion(), cuda.nvrtc.getSupportedArchs()
    except (RuntimeError, ImportError, OSError) as error:
        raise DeviceError(
            f"CuPy cannot load NVRTC ({error}); install the CUDA Toolkit, or CuPy with its extra `ctk`"
        ) from error
    capability = int(cuda.Device(gpu.number).compute_capability)
    if capability < max(70, min(known)):
        raise DeviceError(f"{gpu.name} has compute capability {capability / 10}, which is too old")
    nearest = max(number for number in known if number <= capability)
    return str(version), f"sm_{capability}" if nearest == capability else f"compute_{nearest}"


def load(gpu: Gpu, sources: list[str]) -> list[Any]:
    """A CuPy module for each source. Those that the cache lacks are compiled side by side."""
    cuda = gpu.xp.cuda
    with cache.compiling:
        if missing := [source for source in dict.fromkeys(sources) if (gpu, source) not in _modules]:
            version, target = _toolchain(gpu)

            def fetch(source: str) -> bytes:
                key = cache.key("nvrtc", version, target, PRELUDE, source)
                return cache.fetch(key, partial(build, cuda.nvrtc, source, target))

            with ThreadPoolExecutor(min(len(missing), 8)) as pool:
                for source, code in zip(missing, pool.map(fetch, missing), strict=True):
                    module = cuda.Module()
                    module.load(code)
                    _modules[gpu, source] = module
        return [_modules[gpu, source] for source in sources]
