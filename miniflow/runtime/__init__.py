"""Turns a program into a plan, and runs it. Nothing here knows an op by name."""
