"""The `steps` and `ranker` cases on two threads ("miniflow") against one, so Ratio is the speed-up.

"one core busy" is two threads on two cores, while another process spins on one of them. Linux and CPU only.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.case import MINIFLOW, Case, Form, Options, Side
from benchmarks.measures import TIME, Measure, Step
from benchmarks.suites import ranker, steps

TWO = replace(MINIFLOW, threads=2)
ONE = Side("one thread", "miniflow", rival=True, threads=1)
BUSY = Side("one core busy", "miniflow", threads=2)
SPIN = """
import os, time
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
end = time.monotonic() + 60  # in case nothing ends it
print(flush=True)
while time.monotonic() < end:
    pass
"""


@dataclass(frozen=True)
class Disturbed:
    """A step that is to be timed beside a spinning process."""

    step: Step

    def __call__(self) -> Any:
        return self.step()


def cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    rankers = (replace(case, name=f"ranker, {case.name}") for case in ranker.cases(options))
    for case in *steps.cases(options), *rankers:
        ours = case.forms[MINIFLOW]
        forms = {TWO: ours, ONE: ours, BUSY: {name: partial(disturbed, form) for name, form in ours.items()}}
        yield replace(case, forms=forms, measure=Measure(seconds, TIME.show), flops=None)


def disturbed(form: Form, inputs: Any, device: str) -> Any:
    step, changes = form(inputs, device)
    return Disturbed(step), changes


def seconds(step: Step, cycle: int, synchronize: Callable[[], object]) -> float:
    if not isinstance(step, Disturbed):
        return TIME.take(step, cycle, synchronize)
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as spinner:
        try:
            spinner.stdout.readline()
            return TIME.take(step.step, cycle, synchronize)
        finally:
            spinner.kill()
