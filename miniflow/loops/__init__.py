"""Loops along sequences: from a Python function to a step, to a loop op and the ops around it."""

from miniflow.loops import gradient
from miniflow.loops.functions import beam_search, scan

__all__ = ["beam_search", "scan"]
