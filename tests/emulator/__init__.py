"""Runs the CUDA back end without a GPU. This is test support, not a device."""

import sys
from contextlib import contextmanager

import pytest

from emulator import cupy, driver, machine


def install():
    """Put the emulator in the place of CuPy, the driver and cuDNN. Returns what can `undo` that."""
    patch = pytest.MonkeyPatch()
    patch.setitem(sys.modules, "cupy", cupy)
    patch.setattr("miniflow.backends.cuda.driver.library", driver.library)
    patch.setattr("miniflow.kernels.cudnn.library", lambda: machine.support_library("cudnn.cpp"))
    return patch


@contextmanager
def installed():
    """Gives the stand-in for CuPy, with no fault or work left from before."""
    driver.call("reset")
    patch = install()
    try:
        yield cupy
        cupy.cuda.runtime.deviceSynchronize()  # a fault in a kernel that nothing waited for
    finally:
        patch.undo()
