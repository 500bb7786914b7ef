"""From a program to routines, one way. `pipeline.py` lists the stages; nothing here knows an op by name."""
