"""Draw the README's chart from a file for each run: `python -m benchmarks.chart docs/speed.svg FILE...`."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import report
from benchmarks.case import Options, load
from benchmarks.worker import Record

# label, suite, and a pattern for its cases
BARS = [
    ("Six everyday models, training step", "steps", ""),
    ("Ranker, training step", "ranker", ""),
    ("Tagger, training step", "models", "tagger"),
    ("Transformer, training step", "models", "Transformer"),
    ("Five ranking ops", "five", ""),
    ("fc, forward and backward", "fc", ""),
    ("Ops on sequences", "ragged", ""),
    ("Dense ops and optimizers", "dense", ""),
]


def means(runs: list[list[Record]], suite: str, pattern: str) -> list[float]:
    """For each run that has these cases, the geometric mean of the best peer's time over miniflow's."""
    cases = load(suite, Options(only=pattern))[1]
    ratios = (report.ratios(cases, [record for record in run if record["suite"] == suite]) for run in runs)
    return [statistics.geometric_mean(by_case.values()) for by_case in ratios if by_case]


def main(target: str, *sources: str) -> None:
    runs = [json.loads(Path(source).read_text())["records"] for source in sources]
    bars = {label: found for label, suite, pattern in BARS if (found := means(runs, suite, pattern))}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 0.7 + 0.35 * len(bars)), layout="constrained")
    highest = axes.barh(list(bars), list(map(max, bars.values())), 0.6, color="#a9c5e3")
    axes.barh(list(bars), list(map(min, bars.values())), 0.6, color="#2f6fb3")
    axes.bar_label(highest, list(map(report.span, bars.values())), padding=4)
    axes.axvline(1, color="#c77c11")
    axes.invert_yaxis()
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the fastest peer: geometric mean, lowest to highest run")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
