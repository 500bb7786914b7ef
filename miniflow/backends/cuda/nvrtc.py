"""Machine code for routines: compiled by NVRTC once, kept on disk, and loaded once for each GPU."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from miniflow.backends import cache
from miniflow.backends.cuda.device import Gpu
from miniflow.core.errors import CompileError, DeviceError

PRELUDE = "".join(
    Path(__file__).with_name(name).read_text("utf-8") for name in ("prelude.cuh", "product.cuh")
)


@dataclass(eq=False)
class Module:
    """CuPy unloads a module that nothing refers to."""

    loaded: Any


_modules: WeakValueDictionary[tuple[Gpu, str], Module] = WeakValueDictionary()
_recent: deque[Module] = deque(maxlen=256)  # these stay loaded without a plan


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
            f"CuPy cannot load NVRTC ({error}); install miniflow's extra `cuda12` or `cuda13`"
        ) from error
    capability = int(cuda.Device(gpu.number).compute_capability)
    if capability < max(70, min(known)):
        raise DeviceError(f"{gpu.name} has compute capability {capability / 10}, which is too old")
    nearest = max(number for number in known if number <= capability)
    return str(version), f"sm_{capability}" if nearest == capability else f"compute_{nearest}"


def load(gpu: Gpu, sources: list[str]) -> list[Module]:
    """A module for each source. Those that the cache lacks are compiled side by side."""
    cuda = gpu.xp.cuda
    with cache.compiling:
        found = {source: module for source in sources if (module := _modules.get((gpu, source)))}
        if missing := [source for source in dict.fromkeys(sources) if source not in found]:
            version, target = _toolchain(gpu)

            def fetch(source: str) -> bytes:
                key = cache.key("nvrtc", version, target, PRELUDE, source)
                return cache.fetch(key, partial(build, cuda.nvrtc, source, target))

            codes = cache.in_background([partial(fetch, source) for source in missing], 8)
            for source, code in zip(missing, codes, strict=True):
                (module := Module(cuda.Module())).loaded.load(code)
                found[source] = _modules[gpu, source] = module
                _recent.append(module)
        return [found[source] for source in sources]
