"""Machine code for Numba functions: compiled once, kept on disk, and loaded without Numba after that."""

import functools
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from miniflow.jit import cache

_addresses: dict[str, int] = {}


@functools.cache
def _machine() -> tuple[Any, str]:
    """This CPU, and all that its code depends on besides the code's own description."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    make = functools.partial(target.create_target_machine, cpu, features, opt=3, jit=True)
    emitters = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    return make, cache.key(target.triple, cpu, features, version("numba"), version("llvmlite"), *emitters)


def load(name: str, *arguments: object) -> int:
    """The address of the `numba.cfunc` that `compiled.<name>(*arguments)` makes."""
    make_machine, toolchain = _machine()
    key = cache.key(toolchain, name, repr(arguments))

    def build() -> bytes:
        from miniflow.jit.cpu import compiled

        function = getattr(compiled, name)(*arguments)
        module = llvm.parse_assembly(function.inspect_llvm())
        module.get_function(function.native_name).name = "entry"
        return make_machine().emit_object(module)

    with cache.compiling:
        if key not in _addresses:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), make_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(cache.fetch(key, build)))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address("entry")
            engine.detach()  # never freed: a worker may still be running this code at exit
        return _addresses[key]
