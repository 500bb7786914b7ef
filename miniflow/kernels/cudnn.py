"""Sequence softmax by cuDNN, with one call for each sequence: how a vendor's library becomes a variant."""

import ctypes
import functools
import threading
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np

from miniflow import jit
from miniflow.core.device import Device
from miniflow.core.dtypes import Array
from miniflow.core.errors import DeviceError, InvalidError
from miniflow.core.lod import Offsets
from miniflow.jit import In, InOut, lanes
from miniflow.kernels.softmax import highest, softmax_columns, softmax_columns_grad
from miniflow.ops import sequence as ops

NCHW, ACCURATE, INSTANCE = 0, 1, 0  # the values in cuDNN's headers
DATA_TYPES = {"float32": 0, "float64": 1}
_lock = threading.Lock()  # a handle serves one thread at a time


@functools.cache
def library() -> Any:
    from cuda import pathfinder  # CuPy's own way to find NVIDIA's libraries

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            "library='cudnn' needs cuDNN 9: install nvidia-cudnn-cu12 or nvidia-cudnn-cu13, to match CuPy"
        ) from error


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise DeviceError(f"{name} failed with cuDNN status {status}")


@functools.cache
def _session(_: Device) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    """A handle and a tensor descriptor for the current GPU."""
    handle, descriptor = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cudnnCreate", ctypes.byref(handle))
    _call("cudnnCreateTensorDescriptor", ctypes.byref(descriptor))
    return handle, descriptor


def _each_sequence(device: Device, function: str, offsets: Offsets, *arrays: Array) -> None:
    """Call cuDNN on each sequence of the arrays, of which the last is the output."""
    dtype, addresses = arrays[0].dtype, [*map(device.address, arrays)]
    data_type, real = DATA_TYPES[dtype.name], np.ctypeslib.as_ctypes_type(dtype)
    one, zero = ctypes.byref(real(1)), ctypes.byref(real(0))
    with _lock:
        handle, descriptor = _session(device)
        _call("cudnnSetStream", handle, ctypes.c_void_p(device.stream.ptr))
        for start, stop in pairwise(offsets.tolist()):
            if stop - start >= 2**31:
                raise InvalidError(f"cuDNN takes fewer than 2**31 rows at once, not {stop - start}")
            if stop > start:
                _call("cudnnSetTensor4dDescriptor", descriptor, NCHW, data_type, 1, stop - start, 1, 1)
                *inputs, output = (ctypes.c_void_p(address + start * dtype.itemsize) for address in addresses)
                described = [item for pointer in inputs for item in (descriptor, pointer)]
                _call(function, handle, ACCURATE, INSTANCE, one, *described, zero, descriptor, output)


@jit.per_sequence
def zero_masked(x: In, out: InOut) -> None:
    """A sequence that is all -inf must give zeros, where cuDNN's formula gives NaN."""
    if highest(x, 0, x.size) == -inf:
        for i in lanes(x.size):
            out[i] = 0.0


@jit.kernel(ops.sequence_softmax, device="cuda", library="cudnn")
def sequence_softmax(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    if x.width.size != 1:
        softmax_columns(x, out, logarithm=False)
        return
    library()  # so that its absence is found while planning
    ctx.call(_each_sequence, ctx.device, "cudnnSoftmaxForward", x.rows.offsets, x, out, writes=[out])
    zero_masked(x, out)


@jit.kernel(ops.sequence_softmax.grad, device="cuda", library="cudnn")
def sequence_softmax_grad(ctx: jit.Context) -> None:
    out, d_out, d_x = ctx.input("Out"), ctx.grad("Out"), ctx.grad("X")
    if out.width.size != 1:
        softmax_columns_grad(out, d_out, d_x, logarithm=False)
        return
    ctx.call(
        _each_sequence, ctx.device, "cudnnSoftmaxBackward", out.rows.offsets, out, d_out, d_x, writes=[d_x]
    )
