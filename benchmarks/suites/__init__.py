"""A suite is a module here whose `cases(options)` yields `Case`s. Its docstring heads its table."""
