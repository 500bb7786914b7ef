"""The ranker's peak resident memory over four training steps, beyond its parameters and batches.

A step on a batch of 2 comes first, so that loading and compiling code is not counted.
"factored" is the ranker suite's other algorithm, and is not part of Ratio.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.case import MINIFLOW, TORCH, UNFUSED, Case, Options
from benchmarks.measures import MEMORY
from benchmarks.suites import ranker

STEPS = 4


def cases(options: Options) -> Iterator[Case]:
    if options.device == "cpu":
        forms = {side: ranker.FORMS[side] for side in (MINIFLOW, UNFUSED, TORCH, ranker.FACTORED)}
        inputs = partial(ranker.inputs, [2] + [1024] * STEPS, 128)
        yield Case("batch 1024, width 128", inputs, forms, STEPS, MEMORY)
