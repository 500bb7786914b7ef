"""OpRegistry: every op, and its kernels by (op, device, dtype)."""

from __future__ import annotations

import importlib.metadata
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import InvalidError, NotFoundError, not_found
from miniflow.core.op_names import BUILT_IN, RESERVED, USER

if TYPE_CHECKING:
    from miniflow.core.grad import GradOp
    from miniflow.core.op import Op

Key: TypeAlias = tuple[str, str, str]
Kernel: TypeAlias = Callable[[Any], None]
K = TypeVar("K", bound=Kernel)


class OpRegistry:
    """Ops by type name, and kernels by key. A key may hold one kernel for each library."""

    def __init__(self, plugin_group: str | None = None) -> None:
        self.ops: dict[str, Op] = {}
        self.devices: list[str] = ["cpu", "cuda"]
        self.version = 0  # counts changes, so that executors know when to plan again
        self._kernels: dict[Key, dict[str, Kernel]] = {}
        # Built-in kernels that a user has replaced. Gradients are still derived from them.
        self._replaced: dict[Key, dict[str, Kernel]] = {}
        self._plugin_group = plugin_group  # None once loading has begun
        self._loading = threading.RLock()

    def load_plugins(self) -> None:
        """Import the installed plugins, once. One that fails adds nothing, and gets a warning."""
        with self._loading:
            group, self._plugin_group = self._plugin_group, None
            for plugin in importlib.metadata.entry_points(group=group) if group else ():
                before = dict(self.ops), {key: dict(variants) for key, variants in self._kernels.items()}
                try:
                    if inspect.isfunction(loaded := plugin.load()):
                        loaded()
                except Exception as error:
                    self.ops, self._kernels = before
                    fault = f"{type(error).__name__}: {error}"
                    warnings.warn(f"miniflow plugin {plugin.name!r} is left out: {fault}", stacklevel=2)

    def add_device(self, name: str) -> None:
        """Accept kernels for a new device. It starts with the `jit` kernels that name no device."""
        if name not in self.devices:
            self.devices.append(name)
            for (type, _, dtype), variants in list(self._kernels.items()):
                for library, kernel in variants.items():
                    if getattr(kernel, "portable", False):
                        self._kernels.setdefault((type, name, dtype), {})[library] = kernel

    def add_op(self, op: Op) -> None:
        """Add an op. Its module may define it again, as a notebook does; that drops the old kernels."""
        if (old := self.ops.get(op.type)) and old.built_in and not op.built_in and op.type not in RESERVED:
            op.type = USER + op.type
        if old := self.ops.get(op.type):
            if old.infer.__module__ != op.infer.__module__:
                raise InvalidError(f"an op named {op.type!r} is already defined in {old.infer.__module__}")
            self.remove_op(op.type)
        self.ops[op.type] = op

    def remove_op(self, type: str) -> None:
        op = self.op(type)
        del self.ops[op.type]
        self._kernels = {k: v for k, v in self._kernels.items() if k[0] not in (op.type, op.grad.type)}
        self.version += 1

    def type_of(self, name: str) -> str:
        """The type of the op or grad op that a name means."""
        if name.startswith(BUILT_IN):
            return name.removeprefix(BUILT_IN)
        return USER + name if {USER + name, USER + name.removesuffix("_grad")} & self.ops.keys() else name

    def op(self, name: str) -> Op:
        if (type := self.type_of(name)) not in self.ops:
            self.load_plugins()
        if type not in self.ops:
            raise not_found("op", name, self.ops)
        return self.ops[type]

    def saved_op(self, name: str) -> Op:
        """The op whose `saved_name` this is."""
        self.load_plugins()
        op = self.ops.get(self.type_of(name))
        if not op or op.saved_name != name:
            raise NotFoundError(f"the op {name!r} is not registered; import the module that defines it first")
        return op

    def owner(self, name: str) -> Op:
        """The op of this name, or the one whose grad op has it."""
        return self.op(name if self.type_of(name) in self.ops else name.removesuffix("_grad"))

    def register(
        self, keys: Sequence[Key], kernel: Kernel, library: str = "plain", replace: bool = False
    ) -> None:
        if replace and not _is_built_in(kernel):
            self.load_plugins()  # or a plugin could replace this kernel in turn
        for key in keys:
            self.owner(key[0])
            if key[1] not in self.devices:
                raise not_found("device", key[1], self.devices)
            old = self._kernels.get(key, {}).get(library)
            if old and not replace and not _defined_again(old, kernel):
                raise InvalidError(f"{key} already has a {library!r} kernel; pass replace=True to replace it")
        for key in keys:
            if (old := self._kernels.get(key, {}).get(library)) and _is_built_in(old):
                self._replaced.setdefault(key, {})[library] = old
            self._kernels.setdefault(key, {})[library] = kernel
        self.version += 1

    def keys(self) -> Iterator[Key]:
        self.load_plugins()
        gradients = [(f"{type}_grad", device, dtype) for type, device, dtype in self._kernels]
        return iter({**self._kernels, **dict.fromkeys(filter(self._derived, gradients))})

    def has_derivable(self, type: str) -> bool:
        """Whether an op has a float kernel from which a gradient kernel can be derived."""
        return any(self._derivable((type, device, dtype)) for device in self.devices for dtype in FLOATS)

    def _derivable(self, key: Key) -> dict[str, Any]:
        """The `jit` kernels to derive a gradient from, by library. A plain one serves every library."""
        variants = self._kernels.get(key, {}) | self._replaced.get(key, {})
        found = {library: kernel for library, kernel in variants.items() if hasattr(kernel, "gradient")}
        return {"plain": found["plain"]} if "plain" in found else found

    def _derived(self, key: Key) -> dict[str, Kernel]:
        """The kernels that a grad op's key gets from those of its forward op."""
        op = self.ops.get(key[0].removesuffix("_grad")) if key[0] not in self.ops else None
        if not (op and key[2] in FLOATS and op.derived):
            return {}
        return {library: kernel.gradient for library, kernel in self._derivable((op.type, *key[1:])).items()}

    def derived(self, key: Key, library: str) -> Any:
        """The derived kernel for a grad op's key, even if a written one takes its place."""
        found = self._derivable((key[0].removesuffix("_grad"), *key[1:]))
        if not (kernel := found.get(library) or found.get("plain")):
            raise NotFoundError(f"no gradient is derived for {key}: its op has no jit kernel")
        return kernel.gradient

    def _variants(self, key: Key) -> dict[str, Kernel]:
        return self._derived(key) | self._kernels.get(key, {})

    def keys_of(self, type: str) -> list[Key]:
        return [key for key in self.keys() if key[0] == type]

    def libraries(self, key: Key) -> list[str]:
        return list(self._variants(key))

    def find(self, key: Key, library: str = "plain") -> Kernel:
        """The kernel of this library, or else the plain one."""
        variants = self._variants(key)
        if found := variants.get(library) or variants.get("plain"):
            return found
        others = [
            f"{other}" + ("" if "plain" in libraries else f" in library {', '.join(libraries)}")
            for other in self.keys_of(key[0])
            if (libraries := self.libraries(other))
        ]
        raise NotFoundError(
            f"no kernel for {key}; there are kernels for: {', '.join(others) or 'nothing yet'}"
        )


def _function(kernel: Kernel) -> Any:
    return getattr(kernel, "declare", kernel)  # a jit kernel wraps the function that its author wrote


def _is_built_in(kernel: Kernel) -> bool:
    return _function(kernel).__module__.startswith("miniflow.")


def _defined_again(*kernels: Kernel) -> bool:
    """Whether two kernels are one module-level definition run twice, as when a notebook cell is."""
    functions = [*map(_function, kernels)]
    if not all(map(inspect.isfunction, functions)):
        return False
    old, new = (function.__code__ for function in functions)
    elsewhere_in_file = old.co_filename == new.co_filename and old.co_firstlineno != new.co_firstlineno
    names = {(function.__module__, function.__qualname__) for function in functions}
    return len(names) == 1 and "<locals>" not in new.co_qualname and not elsewhere_in_file


registry = OpRegistry("miniflow.plugins")


def kernel(
    op: Op | GradOp | str,
    device: str | Sequence[str],
    dtype: str | Sequence[str],
    library: str = "plain",
    replace: bool = False,
) -> Callable[[K], K]:
    """Register a function of an `ExecutionContext` as an op's kernel, for each device and dtype given."""
    devices = device if isinstance(device, list | tuple) else [device]
    dtypes: Sequence[Any] = dtype if isinstance(dtype, list | tuple) else [dtype]
    type = registry.type_of(op) if isinstance(op, str) else op.type
    keys = [(type, str(d), dtype_name(t)) for d in devices for t in dtypes]

    def register(function: K) -> K:
        registry.register(keys, function, library, replace)
        return function

    return register
