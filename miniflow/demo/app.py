"""Train the ranker, judge it, and search with it."""

import json
import platform
import textwrap
from itertools import chain

import numpy as np
from tqdm import tqdm

import miniflow as mf
from miniflow.demo.corpus import Function, hold_out, standard_library
from miniflow.demo.metrics import bm25, mean_reciprocal_rank
from miniflow.demo.model import BATCH, Ranker
from miniflow.demo.text import Vocabulary

EPOCHS = 4
TEST_PAIRS = 1000
EXAMPLES = ["compute the median", "send an email message", "wrap text to a width"]


class Search:
    """A ranker over some functions, of which `test_pairs` are kept out of its training."""

    def __init__(self, functions: list[Function], test_pairs: int, device: str) -> None:
        self.functions = functions
        self.train_set, self.test_set = hold_out(functions, test_pairs)
        self.vocabulary = Vocabulary()
        self.queries = self.vocabulary.add(function.summary for function in functions)
        self.documents = self.vocabulary.add(function.document for function in functions)
        self.ranker = Ranker(len(self.vocabulary), device)

    def train(self) -> dict[str, float]:
        """Train the ranker, and return the mean reciprocal ranks on the test set."""
        test = self.queries[self.test_set], self.documents[self.test_set]
        pairs = {"query": self.queries[self.train_set], "document": self.documents[self.train_set]}
        epochs = [mf.batches(pairs, BATCH, seed=epoch) for epoch in range(EPOCHS)]
        with tqdm(chain(*epochs), "Training", sum(map(len, epochs)), unit="batch") as bar:
            untrained = mean_reciprocal_rank(self.ranker.scores(*test))
            for batch in bar:
                bar.set_postfix_str(f"loss {self.ranker.learn(**batch):.3f}", refresh=False)
        return {
            "mrr": mean_reciprocal_rank(self.ranker.scores(*test)),
            "mrr_untrained": untrained,
            "mrr_bm25": mean_reciprocal_rank(bm25(*test)),
        }

    def find(self, questions: list[str], count: int) -> list[list[Function]]:
        """The best functions for each question; none if all its words are unknown."""
        queries = self.vocabulary.look_up(questions)
        best = np.argsort(-self.ranker.scores(queries, self.documents))[:, :count]
        return [
            [self.functions[i] for i in row if len(words)] for row, words in zip(best, queries, strict=True)
        ]


def run(question: str | None, device: str, as_json: bool) -> None:
    search = Search(standard_library(), TEST_PAIRS, device)
    if as_json:
        report: dict[str, object] = {**search.train()}
        if question is not None:
            report["results"] = [function.full_name for function in search.find([question], 5)[0]]
        print(json.dumps(report))
        return

    print(
        f"Learning to find functions of Python {platform.python_version()}'s standard library "
        f"from the first sentence of their docstrings, on {len(search.train_set):,} pairs.",
        flush=True,
    )
    figures = search.train()
    print(
        f"\nMean reciprocal rank among {len(search.test_set):,} functions from modules left out of training:"
    )
    for label, key in ("untrained", "mrr_untrained"), ("BM25", "mrr_bm25"), ("trained", "mrr"):
        print(f"  {label:<10} {figures[key]:.3f}")

    questions, count = (EXAMPLES, 3) if question is None else ([question], 5)
    for asked, found in zip(questions, search.find(questions, count), strict=True):
        print(f"\n{asked!r}")
        for function in found:
            print(f"  {function.full_name:<44} {textwrap.shorten(function.summary, 70, placeholder=' ...')}")
        if not found:
            print("  The standard library has none of these words.")
    if question is None:
        print('\nAsk your own: miniflow demo "extract a zip archive"')
