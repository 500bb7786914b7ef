"""The first training step in a new process, with an empty `MINIFLOW_CACHE_DIR` and then with that one warm.

"first step" runs from before the program is built until the first `run` returns; "process" is the whole
process, with its imports. The ranker is under SGD, and the Transformer has 8 layers of width 128 under Adam.
`--checkout` adds another checkout's miniflow as the peer. Each figure is a single sample.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path

from benchmarks.case import MINIFLOW, Case, Options, Side
from benchmarks.measures import TIME, Measure

ROOT = Path(__file__).parents[2]
OTHER = Side("other checkout", "miniflow", rival=True)
CACHES = "empty cache", "warm cache"


class Figure:
    """A step with no results to compare, which holds what another process measured."""

    def __init__(self, checkout: str, key: tuple[str, str, str], device: str) -> None:
        self.seconds = measured(checkout, key[0], device)[key[1:]]

    def __call__(self) -> list[object]:
        return []


def cases(options: Options) -> Iterator[Case]:
    checkouts = {MINIFLOW: str(ROOT)} | ({OTHER: options.checkout} if options.checkout else {})
    forms = {side: {"new process": partial(Figure, checkout)} for side, checkout in checkouts.items()}
    reported = Measure(lambda figure, *_: figure.seconds, TIME.show)
    for key in product(["ranker", "Transformer"], CACHES, ["first step", "process"]):
        yield Case(", ".join(key), partial(tuple, key), forms, measure=reported)


@cache
def measured(checkout: str, model: str, device: str) -> dict[tuple[str, str], float]:
    package, figures = Path(checkout, "miniflow"), {}
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)  # as installing does
    command = [sys.executable, "-P", ROOT / "benchmarks" / "first_step_job.py", model, device]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": checkout, "MINIFLOW_CACHE_DIR": folder}
        for state in CACHES:
            start = time.perf_counter()
            printed = subprocess.check_output(command, env=environment, text=True, timeout=600)
            figures[state, "process"], figures[state, "first step"] = (
                time.perf_counter() - start,
                float(printed),
            )
    return figures
