"""Saving a program with its state, and loading it. docs/saving.md describes the file."""

from miniflow.io.files import load, save
