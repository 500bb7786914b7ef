"""Tensors, programs, op definitions and the registry: everything that needs no compiler."""
