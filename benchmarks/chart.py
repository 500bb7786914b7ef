"""Draw the README's chart: `python -m benchmarks.chart docs/speed.svg results.json ...`."""

import json
import re
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.case import COMPILED, JAX, MINIFLOW, TORCH

# label, suite, and a pattern for its cases
BARS = [
    ("Ranker, training step", "ranker", ""),
    ("Tagger, training step", "models", "tagger"),
    ("Transformer, training step", "models", "Transformer"),
    ("Five ranking ops", "five", ""),
    ("Ops on sequences", "ragged", ""),
    ("Dense ops and optimizers", "dense", ""),
]


def ratios(records: list[dict], suite: str, pattern: str) -> list[float]:
    """For each case, the best peer's time over miniflow's."""
    timed = [
        r for r in records if r["suite"] == suite and re.search(pattern, r["case"], re.I) and "value" in r
    ]

    def best(case: str, *sides: str) -> float:
        return min(r["value"] for r in timed if r["case"] == case and r["side"] in sides)

    cases = {record["case"] for record in timed}
    return [best(case, TORCH.name, COMPILED.name, JAX.name) / best(case, MINIFLOW.name) for case in cases]


def main(target: str, *sources: str) -> None:
    records = [record for source in sources for record in json.loads(Path(source).read_text())["records"]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    means = [statistics.geometric_mean(ratios(records, suite, pattern)) for _, suite, pattern in BARS]
    axes.bar_label(
        axes.barh([label for label, *_ in BARS], means, 0.6, color="#2f6fb3"), fmt="%.1fx", padding=4
    )
    axes.axvline(1, color="#c77c11")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the fastest peer, geometric mean (the line is a tie)")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
