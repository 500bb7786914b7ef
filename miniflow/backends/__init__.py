"""Back ends, found by device name. A plugin adds one with `register`."""

import re
from collections.abc import Callable

from miniflow.backends.backend import Backend
from miniflow.core.errors import DeviceError
from miniflow.core.registry import registry


def _cpu(number: int | None) -> Backend:
    from miniflow.backends.cpu.backend import CPU_BACKEND

    if number is not None:
        raise _unknown(f"cpu:{number}")
    return CPU_BACKEND


def _interpreter(number: int | None) -> Backend:
    from miniflow.backends.interpreter.backend import Interpreter

    if number is not None:
        raise _unknown(f"interpreter:{number}")
    return Interpreter()


def _cuda(number: int | None) -> Backend:
    from miniflow.backends.cuda.backend import CudaBackend
    from miniflow.backends.cuda.device import find_gpu

    return CudaBackend(find_gpu(number or 0))


_makers: dict[str, Callable[[int | None], Backend]] = {
    "cpu": _cpu,
    "cuda": _cuda,
    "interpreter": _interpreter,
}


def register(name: str, make: Callable[[int | None], Backend]) -> None:
    """Add a device. `Executor(f"{name}:1")` then runs on `make(1)`, and `Executor(name)` on `make(None)`."""
    _makers[name] = make
    registry.add_device(name)


def find(device: str) -> Backend:
    registry.load_plugins()
    match = isinstance(device, str) and re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", device)
    if not match or match[1] not in _makers:
        raise _unknown(device)
    return _makers[match[1]](match[2] and int(match[2]))  # type: ignore[arg-type]


def _unknown(device: object) -> DeviceError:
    others = "".join(f"{name!r}, " for name in _makers if name != "cuda")
    return DeviceError(f"the device must be {others}'cuda' or 'cuda:N', but is {device!r}")
