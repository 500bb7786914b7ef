"""Peak resident memory over four training steps of the ranker and of each large model of `steps`.

Parameters, optimizer state and batches are not counted, nor is code: a step on a batch of 2 comes first. Each
form has a process of its own. "factored" is the ranker suite's other algorithm, and is not part of Ratio.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks import step_case
from benchmarks.case import MINIFLOW, TORCH, UNFUSED, Case, Options
from benchmarks.measures import MEMORY
from benchmarks.suites import ranker, steps

STEPS = 4


def cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    forms = {side: ranker.FORMS[side] for side in (MINIFLOW, UNFUSED, TORCH, ranker.FACTORED)}
    inputs = partial(ranker.inputs, [2] + [1024] * STEPS, 128)
    yield Case("ranker, batch 1024", inputs, forms, STEPS, MEMORY)
    for name, (model, size) in steps.LARGE.items():
        timed = step_case.step_case(name, model, size, one_hot=False)
        forms = {side: timed.forms[side] for side in (MINIFLOW, TORCH)}
        yield Case(name, partial(step_case.inputs, model, [2] + [size] * STEPS), forms, STEPS, MEMORY)
