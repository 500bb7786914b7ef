"""Races between miniflow and its peers. `python -m benchmarks --help` lists the options."""
