"""Runs the CUDA back end without a GPU. This is test support, not a device."""
