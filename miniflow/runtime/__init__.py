"""Gives a compiled graph memory, and runs it. Nothing here knows an op by name."""
