"""check_op: every kernel of an op, against its reference and against finite differences."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from miniflow import backends
from miniflow.backends.backend import Backend
from miniflow.backends.interpreter.backend import Interpreter
from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import DeviceError, WrongTypeError
from miniflow.core.grad import GradOp
from miniflow.core.op import Op
from miniflow.core.registry import registry
from miniflow.core.tensor import LoDTensor
from miniflow.jit.context import Declared
from miniflow.testing.kernel_check import KernelCheck
from miniflow.testing.references import Reference, known
from miniflow.testing.report import Kernel, Report
from miniflow.testing.sampling import Sample, as_sample


def check_op(
    op: Op | GradOp | str,
    samples: Iterable[Any] | None = None,
    reference: Reference | None = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    stretch: bool = True,
) -> Report:
    """Check each kernel of an op that can run here, or only those of one device or dtype.

    A sample is the op's arguments, as a tuple or a dict, with arrays or LoDTensors for its inputs. Each is
    also tried with empty sequences, as an empty batch and, with `stretch`, with narrow and wide rows and long
    sequences. `reference` takes the same arguments and returns the outputs; without one, kernels are compared
    with the CPU's float64 one. Raises AssertionError, or else returns a report of what it ran and skipped.
    """
    if not isinstance(op, Op | GradOp | str):
        raise WrongTypeError(f"check_op takes an op or its name, but got {op!r}; a layer is not an op")
    if not isinstance(op, Op):
        op = registry.owner(op if isinstance(op, str) else op.saved_name)
    own_samples, own_reference = known(op)
    if isinstance(samples, Mapping | Sample | LoDTensor | np.ndarray):
        samples = [samples]
    chosen = own_samples if samples is None else [*map(as_sample, samples)]
    report, attempted = Report(op.type), False
    for kernels in _kernels(op):
        first = kernels[0]
        backend = _backend_for(first, device, None if dtype is None else dtype_name(dtype))
        if isinstance(backend, str):  # the reason to skip them
            report.skipped |= dict.fromkeys(kernels, backend)
            continue
        try:
            checker = KernelCheck(op, reference or own_reference, kernels, backend, report)
            backend.device.entering(checker.check)(chosen, stretch)
        except DeviceError as error:  # the device lacks something; a kernel's own errors are AssertionErrors
            report.skipped |= dict.fromkeys(kernels, str(error))
            if first.interpreted:
                continue
            if first.library == "plain":
                raise
            warnings.warn(f"library {first.library!r} is not checked: {error}", stacklevel=2)
        attempted = True
    if not attempted:
        raise AssertionError(f"{op.type} has no kernel to check; its keys are {registry.keys_of(op.type)}")
    return report


def _kernels(op: Op) -> Iterator[list[Kernel]]:
    """Each kernel of the op, together with the kernel of its gradient.

    Those for the interpreter come first, because it can name the line of a fault.
    """
    keys = registry.keys_of(op.type) + [key for key in registry.keys_of(op.grad.type) if key[2] in FLOATS]
    variants = sorted({(*key[1:], library) for key in keys for library in registry.libraries(key)})
    for interpreted in True, False:
        for device, dtype, library in variants:
            types = [type for type in (op.type, op.grad.type) if (type, device, dtype) in keys]
            kernels = [Kernel(type, device, dtype, library, interpreted) for type in types]
            if not interpreted or any(map(_has_bodies_of_its_own, kernels)):
                yield kernels


def _has_bodies_of_its_own(kernel: Kernel) -> bool:
    """Whether this is a `jit` kernel to interpret. One that is shared with the CPU is interpreted there."""

    def registered(device: str) -> object:
        key = kernel.type, device, kernel.dtype
        return kernel.library in registry.libraries(key) and registry.find(key, kernel.library)

    own = registered(kernel.device)
    return isinstance(own, Declared) and (kernel.device == "cpu" or own != registered("cpu"))


def _backend_for(kernel: Kernel, device: str | None, dtype: str | None) -> Backend | str:
    """Where to run a kernel, or else why it is skipped."""
    if dtype not in (None, kernel.dtype):
        return f"dtype={dtype!r} leaves it out"
    if device is None:
        try:
            return Interpreter(kernel.device) if kernel.interpreted else backends.find(kernel.device)
        except DeviceError as error:
            return str(error)
    backend = backends.find(device)
    if kernel.interpreted and isinstance(backend, Interpreter):
        return Interpreter(kernel.device)
    if kernel.interpreted or isinstance(backend, Interpreter) or backend.device.kind != kernel.device:
        return f"device={device!r} leaves it out"
    return backend
