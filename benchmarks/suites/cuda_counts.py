"""What a training step costs on CUDA, in figures that need no GPU. The models are in tests/training_steps.py.

Launches, calls and waits are counted on the emulator. Spills are those that NVRTC reports for sm_90, summed
over the step's kernels. Attention's scratch is the number of arrays in global memory that only one of its
kernels uses.
"""

import importlib.util
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from benchmarks.case import MINIFLOW, Case, Options
from benchmarks.measures import Measure
from benchmarks.worker import ROOT

# Each model with its function, that function's arguments, and the most launches that it should take.
MODELS = {
    "ranker": ("ranker", (), 25),
    "Transformer": ("transformer", (), 90),
    "LSTM, length 12": ("lstm", (12,), 30),
    "LSTM, length 155": ("lstm", (155,), 30),
    "LSTM by scan, length 12": ("lstm", (12, True), 30),
    "LSTM by scan, length 155": ("lstm", (155, True), 30),
}
WARM_UP = 3  # steps, in which memory grows and kernels are loaded
NEEDED = "cupy", "pytest"


class Count:
    """A step with no results to compare, which holds a figure."""

    def __init__(self, figure: Callable[[], int], device: str) -> None:
        if (tests := str(ROOT / "tests")) not in sys.path:
            sys.path.append(tests)
        self.value = figure()

    def __call__(self) -> list[object]:
        return []


def cases(options: Options) -> Iterator[Case]:
    def case(name: str, figure: Callable[..., int], *arguments: Any, limit: int | None = None) -> Case:
        counted = Measure(lambda count, *_: count.value, "{:,.0f}".format)
        forms = {MINIFLOW: {"emulated": Count}}
        return Case(name, lambda: partial(figure, *arguments), forms, measure=counted, limit=limit)

    if options.device != "cpu":
        return
    if sys.platform != "linux" or not (shutil.which("g++") and all(map(importlib.util.find_spec, NEEDED))):
        print("cuda_counts is left out: it needs Linux, g++ and the `test` extra.", file=sys.stderr)
        return
    for model, (*_, launches) in MODELS.items():
        yield case(f"{model}: launches", cost, model, "launches", limit=launches)
        yield case(f"{model}: library calls", cost, model, "library_calls")
        yield case(f"{model}: blocking waits", cost, model, "waits", limit=1)
        yield case(f"{model}: Python calls", cost, model, "python_calls", limit=149)
        yield case(f"{model}: spilled bytes", spilled, model)
    for width in 16, 64, 128:
        yield case(f"attention, heads {width} wide: global scratch", global_scratch, width)


def built(model: str) -> tuple[Any, Any, Any]:
    import training_steps

    function, arguments, _ = MODELS[model]
    return getattr(training_steps, function)(*arguments)


@cache
def costs(model: str) -> Any:
    import emulator
    from emulator.counting import counted

    import miniflow as mf

    program, loss, feed = built(model)
    with emulator.installed():
        executor = mf.Executor("cuda")
        for _ in range(WARM_UP):
            executor.run(program, feed, [loss])
        other_lengths = {name: value[1:] for name, value in feed.items()}
        return counted(partial(executor.run, program, other_lengths, [loss]))


def cost(model: str, name: str) -> int:
    return getattr(costs(model), name)


def spilled(model: str) -> int:
    import emulator
    from cupy.cuda import nvrtc
    from kernel_resources import resources, sources_of

    program, loss, _ = built(model)
    with emulator.installed():
        sources = sources_of(program, [loss])
    return sum(kernel.spilled for kernel in resources(nvrtc, sources))


def global_scratch(width: int) -> int:
    import emulator
    from training_steps import transformer

    from miniflow import backends
    from miniflow.compiler import pipeline
    from miniflow.compiler.nodes import Wave

    program, loss, _ = transformer(2 * width, heads=2)
    with emulator.installed():
        lowered = dict(pipeline.stages(program, [loss], backends.find("cuda"), pipeline.Options()))["lower"]
    tasks = (task for node in lowered.nodes if isinstance(node, Wave) for task in node.tasks)
    return sum(
        len({*task.writes} - {*task.group.writes})
        for task in tasks
        if task.group and any(n.operation and "attention" in n.operation.type for n in task.group.launches)
    )
