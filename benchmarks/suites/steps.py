"""Whole training steps of six ragged models in float32, with new lengths and a new feed in every step.

Lengths are log-normal, and ids follow Zipf's law. Widths run from 6 to 400. "Of peak" is the FLOPs of the
step's matrix products over miniflow's time for the whole step, as a share of the machine's FMA peak.
"""

from collections.abc import Iterator

from benchmarks import step_models as models
from benchmarks.case import Case, Options
from benchmarks.step_case import step_case

# Each model with the number of sequences in its batch.
SMALL = {
    "Deep Interest Network": (models.deep_interest(item_width=12, category_width=6, history=20), 32),
    "graph attention": (models.graph_attention(features=50, heads=4, width=6, degree=8), 300),
    "hierarchical attention": (models.hierarchical_attention(50, 64, 36, sentences=6, words=12), 16),
    "text CNN": (models.text_cnn(embedding=30, filters=50, words=20), 32),
    "Deep Sets": (models.deep_sets(hidden=40, pooled=56, top=128, members=24), 32),
    "listwise ranker": (models.listwise_ranker(features=46, first=72, second=24, documents=30), 16),
}
LARGE = {
    "Deep Interest Network": (models.deep_interest(item_width=36, category_width=12, history=40), 512),
    "graph attention": (models.graph_attention(features=100, heads=8, width=12, degree=12), 6000),
    "hierarchical attention": (models.hierarchical_attention(100, 100, 72, sentences=8, words=16), 128),
    "text CNN": (models.text_cnn(embedding=60, filters=100, words=50), 128),
    "Deep Sets": (models.deep_sets(hidden=100, pooled=150, top=300, members=40), 512),
    "listwise ranker": (models.listwise_ranker(features=136, first=400, second=100, documents=40), 128),
}


def cases(options: Options) -> Iterator[Case]:
    for name in SMALL:
        for label, (model, size) in ("small", SMALL[name]), ("large", LARGE[name]):
            yield step_case(f"{name}, {model.optimizer}, {label}", model, size, one_hot=label == "small")
