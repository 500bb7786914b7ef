"""Compiles CUDA C++ with g++, for machine.cpp to run."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from miniflow.backends import cache

HERE = Path(__file__).parent
HEADER = (HERE / "device.h").read_text()
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-strict-aliasing"]
KERNEL_FLAGS = [
    "-O0",
    "-nostdlib",
    "-fno-use-linker-plugin",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility-inlines-hidden",
    "-fsanitize=thread,signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow,bounds",
    "-fsanitize-undefined-trap-on-error",
    "--param=tsan-instrument-func-entry-exit=0",
]


@functools.cache
def version():
    """Identifies all that shapes a compiled kernel, besides its source."""
    compiler = subprocess.run(
        ["g++", "-dumpfullversion", "-dumpmachine"], capture_output=True, text=True
    ).stdout
    return cache.key(compiler, HEADER, Path(__file__).read_text())


def _compile(source, flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS, *flags, "-I", HERE, "-x", "c++", "-", "-o", Path(folder, "unit.so")]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        assert not result.returncode, f"{result.stderr}\n{source}"
        return Path(folder, "unit.so").read_bytes()


def compile_kernels(source):
    """A library with an `Entry` named `<kernel>_entry` for each kernel."""
    entries = []
    for name, parameters in re.findall(r"__global__ void \S+ (\w+)\((.*)\)", source):
        types = [parameter.rsplit(" ", 1)[0] for parameter in parameters.split(", ")]
        arguments = ", ".join(f"*({type}*)given[{index}]" for index, type in enumerate(types))
        sizes = "".join(f"sizeof({type}), " for type in types)
        entries.append(
            "__attribute__((no_sanitize_thread))\n"
            f"static void run_{name}(void** given) {{ {name}({arguments}); }}\n"
            f"static const unsigned long sizes_{name}[] = {{{sizes}0}};\n"
            f"Entry {name}_entry = {{run_{name}, sizes_{name}, __start_shared, __stop_shared}};\n"
        )
    source = source.replace('extern "C" __global__', "static")
    return _compile(HEADER + source + "".join(entries), KERNEL_FLAGS)


def load(code, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(prefix=cache.key(code.hex())[:16], suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.PyDLL(file.name, mode)


@functools.cache
def support_library(name, mode=ctypes.RTLD_LOCAL):
    source = (HERE / name).read_text()
    code = cache.fetch(cache.key(version(), source), lambda: _compile(source, ["-O2", "-U_FORTIFY_SOURCE"]))
    return load(code, mode)
