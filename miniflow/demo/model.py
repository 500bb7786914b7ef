"""The ranker: it turns queries and documents into vectors that point the same way when they match."""

import numpy as np

import miniflow as mf
from miniflow import layers as L

WIDTH = 512
BATCH = 128


def encode(name: str, table: mf.Variable) -> mf.Variable:
    """A unit vector for each text: the sum of its words, weighted by what they are and where they stand."""
    words = L.lookup_table(table, mf.data(name, [-1], "int64", lod_level=1))
    attention = mf.parameter(f"{name}_attention", [WIDTH], init=0.0)
    importance = L.mv(L.add_position_encoding(words, alpha=0.03, beta=0.1), attention)
    weights = L.sequence_softmax(importance)
    return L.l2_normalize(L.sequence_pool(words * weights[:, None], "sum")).named(f"{name}_vector")


class Ranker:
    def __init__(self, vocabulary_size: int, device: str) -> None:
        with mf.Program(seed=0) as self.training:
            table = mf.parameter("table", [vocabulary_size, WIDTH], init=mf.initializer.Normal())
            query, document = encode("query", table), encode("document", table)
            self.encoding = self.training.clone()

            # A query should be closer to its own document than to the others of its batch.
            self.loss = L.contrastive_loss(query, document, temperature=0.1).mean()
            mf.optimizer.Adagrad(0.1).minimize(self.loss)

        self.executor = mf.Executor(device)

    def learn(self, query: mf.LoDTensor, document: mf.LoDTensor) -> float:
        """Take one step on a batch of matching pairs, and return the loss."""
        (loss,) = self.executor.run(self.training, {"query": query, "document": document}, [self.loss])
        return float(loss)

    def scores(self, queries: mf.LoDTensor, documents: mf.LoDTensor) -> np.ndarray:
        """The cosine of every query with every document."""
        return self._directions("query", queries) @ self._directions("document", documents).T

    def _directions(self, name: str, texts: mf.LoDTensor) -> np.ndarray:
        feeds = mf.batches({name: texts}, BATCH, shuffle=False)
        return np.vstack([self.executor.run(self.encoding, feed, [f"{name}_vector"])[0] for feed in feeds])
