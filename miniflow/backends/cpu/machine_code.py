"""Machine code for routines: compiled once, kept on disk, and unloaded a while after its last plan."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from miniflow.backends import cache
from miniflow.backends.cpu import product
from miniflow.backends.cpu.intrinsics import FRAME, FRAME_ADDRESS
from miniflow.backends.cpu.target import Target, target
from miniflow.jit import printer, tree
from miniflow.jit.tree import Routine

RECENT = 256  # routines that stay loaded without a plan
PACKAGE = Path(cache.__file__).parent.parent
COMPILER_SOURCES = ("backends/backend.py", "backends/cpu/*.py", "jit/**/*.py")  # part of each cache key


class Code:
    """A function in memory, for as long as this object lives."""

    def __init__(self, library: Any, needs: Iterable["Code"]) -> None:
        self.address: int = library["entry"]
        self._keeps_alive = library, list(needs), _linker()


_loaded: WeakValueDictionary[str, Code] = WeakValueDictionary()
_recent: deque[Code] = deque(maxlen=RECENT)
_numbers = itertools.count()
_llvm = threading.Lock()  # held for a whole module, so that the other thread is free to write the next


def _machine(cpu: Target) -> Any:
    import llvmlite.binding as llvm

    options = {"opt": 2, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(cpu.triple).create_target_machine(cpu.cpu, cpu.features, **options)


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    # JITLink keeps a routine's code and constants together. The default linker maps them one by one, and
    # aborts the process if they land more than 2 GiB apart.
    linker = llvm.create_lljit_compiler(_machine(target()), use_jit_link=True)
    linker.close = lambda: None  # a worker may still be running its code at exit
    return linker


@functools.cache
def _toolchain() -> str:
    """All that machine code depends on, besides its routine."""
    import llvmlite

    paths = [path for pattern in COMPILER_SOURCES for path in sorted(PACKAGE.glob(pattern))]
    sources = [path.read_text("utf-8") for path in paths]
    return cache.key(repr(target()), llvmlite.__version__, *sources)


def source(routine: Routine) -> str:
    from miniflow.backends.cpu.emit import module_of

    printer.verify(routine, [FRAME, FRAME_ADDRESS])
    return module_of(routine)


def compile_for(cpu: Target, routine: Routine, assembly: bool = False) -> Any:
    """An object file, or its assembly."""
    import llvmlite.binding as llvm

    text = source(routine)
    with _llvm:
        machine, module = _machine(cpu), llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False  # `lanes` loops say where
        tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _image(key: str, routine: Callable[[], Routine]) -> bytes:
    return cache.fetch(key, lambda: compile_for(target(), routine()))


def _linked(image: bytes, needs: dict[str, Code]) -> Code:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(image)
    for name, code in needs.items():
        builder.import_symbol(name, code.address)
    library = builder.add_current_process().export_symbol("entry").link(_linker(), str(next(_numbers)))
    return Code(library, needs.values())


class _Wanted(NamedTuple):
    """A routine to load. It is built only if the disk cache lacks it."""

    build: Callable[[], Routine]
    calls: dict[str, str]  # by symbol, the key of each wanted routine that it calls; those call no others


def _load_all(wanted: dict[str, _Wanted]) -> dict[str, Code]:
    with cache.compiling:
        _linker()
        found = {key: code for key in wanted if (code := _loaded.get(key))}

        def link(key: str, image: bytes) -> Code:
            found[key] = _linked(image, {name: found[other] for name, other in wanted[key].calls.items()})
            return found[key]

        if missing := [key for key in wanted if key not in found]:
            # LLVM compiles one module at a time, but meanwhile Python can write the next.
            images = cache.in_background([functools.partial(_image, k, wanted[k].build) for k in missing], 2)
            # A routine is linked after those that it calls.
            pairs = sorted(zip(missing, images, strict=True), key=lambda pair: bool(wanted[pair[0]].calls))
            _recent.extend(cache.in_background([functools.partial(link, *pair) for pair in pairs], 1))
            _loaded.update(found)
        return found


def _own(build: Callable[..., Routine], *arguments: object) -> tuple[str, _Wanted]:
    """One of the back end's own routines, and its key. Its name is enough, since its source is hashed."""
    key = cache.key(_toolchain(), build.__name__, *(getattr(a, "__name__", str(a)) for a in arguments))
    return key, _Wanted(functools.partial(build, *arguments), {})


@functools.cache
def load_own(build: Callable[..., Routine], *arguments: object) -> Code:
    key, wanted = _own(build, *arguments)
    return _load_all({key: wanted})[key]


def load(routines: Iterable[Routine]) -> dict[Routine, Code]:
    keys, wanted = {}, {}
    texts = {routine: printer.show("entry", routine) for routine in dict.fromkeys(routines)}
    # Longest first, so that each is written in less time than the one before it takes to compile.
    for routine in sorted(texts, key=lambda routine: -len(texts[routine])):
        keys[routine] = key = cache.key(_toolchain(), texts[routine])
        dtypes = {s.out.buffer.dtype for s in tree.walk(routine.block) if isinstance(s, tree.Dot)}
        dots = {f"dot_{dtype}": _own(product.routine, dtype, target().tile_bytes) for dtype in dtypes}
        calls = {symbol: dot_key for symbol, (dot_key, _) in dots.items()}
        wanted[key] = _Wanted(lambda routine=routine: routine, calls)  # type: ignore[misc]
        wanted.update(dots.values())
    codes = _load_all(wanted)
    return {routine: codes[key] for routine, key in keys.items()}
