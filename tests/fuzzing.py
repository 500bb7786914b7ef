"""What the property tests share: how many cases they generate, and the count of those that ran.

`make fuzz` runs them alone, fifty times as long, and prints the counts.
"""

import os
import pickle
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import miniflow as mf

FUZZ = int(os.environ.get("MINIFLOW_TEST_FUZZ", "1"))
outcomes = Counter()  # of the running test's cases; conftest.py collects them


def tally(outcome="checked", count=1):
    """Count cases by what became of them. A test that counts none is one case."""
    outcomes[outcome] += count


def seeds(count):
    """Run a test for `count` values of `seed`, times MINIFLOW_TEST_FUZZ."""
    return lambda test: pytest.mark.generated(pytest.mark.parametrize("seed", range(count * FUZZ))(test))


def examples(count):
    """Run a Hypothesis test on `count` repeatable examples, times MINIFLOW_TEST_FUZZ."""
    from hypothesis import HealthCheck, Phase, settings

    repeatable = settings(
        max_examples=count * FUZZ,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: pytest.mark.generated(repeatable(test))


def pick(random, options):
    return options[random.integers(len(options))]


def reloaded(program, scope, by_pickle=False):
    """A program and its scope, as they come back from a file."""
    if by_pickle:
        return pickle.loads(pickle.dumps((program, scope)))
    with tempfile.TemporaryDirectory() as folder:
        mf.save(path := Path(folder, "model.safetensors"), program, scope)
        return mf.load(path)
