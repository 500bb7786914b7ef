"""Find the banking questions that ask what a new one asks, and print NDCG@10 on BANKING77's test split.

Each test question is a query, the training questions are the documents, and a document is relevant if
it has the query's intent. One encoder, a bag of embeddings, serves both sides. The settings were chosen
with --validate, which reads only the training split.

    python examples/similar_questions.py FOLDER

FOLDER holds train.csv and test.csv, gzipped or not, from banking_data/ in
https://github.com/PolyAI-LDN/task-specific-datasets (Casanueva et al., 2020; CC BY 4.0).
"""

import argparse
import csv
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
from text_files import read_lines
from tqdm import trange

import miniflow as mf
from miniflow import layers as L

WIDTH, DROPOUT, SHARPNESS = 128, 0.5, 15  # the last multiplies cosines before their softmax
EPOCHS, BATCH, RATE = 20, 256, 0.01


def read(folder: Path, split: str) -> np.ndarray:
    """Rows of (text, intent)."""
    path = next(filter(Path.exists, [folder / f"{split}.csv", folder / f"{split}.csv.gz"]), None)
    if not path:
        raise SystemExit(f"expected {split}.csv or {split}.csv.gz in {folder}")
    lines = read_lines(path)
    delimiter = max(",;\t|", key=next(filter(str.strip, lines), "").count)  # the one that the header uses
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise SystemExit(f"{path}:{reader.line_num}: {error}; is a quotation left open?") from None
    header = [name.lower() for name in rows.pop(0)[1]] if rows else []
    if not rows or not {"text", "category"} <= set(header):
        raise SystemExit(f"{path}: expected the header text,category and then rows, but it begins {header}")
    wanted = [header.index("text"), header.index("category")]
    for number, row in rows:
        if len(row) != len(header) or not all(row[column] for column in wanted):
            raise SystemExit(f"{path}:{number}: expected values for {header}, but found {row}")
    return np.array([row for _, row in rows])[:, wanted]


def features(text: str) -> list[str]:
    """Words, pairs of words, and runs of four letters, which survive typing errors."""
    words = [f"<{word}>" for word in re.findall(r"\w+", text.lower())]
    runs = [word[start : start + 4] for word in words for start in range(len(word) - 3)]
    return words + [first + second for first, second in pairwise(words)] + runs


def as_ids(texts: np.ndarray, vocabulary: dict[str, int]) -> mf.LoDTensor:
    known = [[vocabulary[feature] for feature in features(text) if feature in vocabulary] for text in texts]
    return mf.LoDTensor.from_sequences(known, dtype="int64")


def encode(name: str, table: mf.Variable) -> mf.Variable:
    """A unit vector for each text."""
    ids = mf.data(name, [-1], "int64", lod_level=1)
    summed = L.sequence_pool(L.dropout(L.lookup_table(table, ids), DROPOUT), "sum")
    return L.l2_normalize(summed)


def as_lists(matrix: mf.Variable) -> mf.Variable:
    """Each row as one sequence."""
    return L.sequence_unpad(matrix, L.fill_like(matrix.astype("int64"), 1).sum(axis=1))


def main(folder: Path, validate: bool) -> None:
    rng = np.random.default_rng(0)
    train = rng.permutation(read(folder, "train"))
    test, train = np.split(train, [len(train) // 5]) if validate else (read(folder, "test"), train)
    seen = sorted({feature for text in train[:, 0] for feature in features(text)})
    vocabulary = {feature: id for id, feature in enumerate(seen)}
    numbers = np.unique([*train[:, 1], *test[:, 1]], return_inverse=True)[1]
    documents, (intents, test_intents) = as_ids(train[:, 0], vocabulary), np.split(numbers, [len(train)])
    steps = -(-len(train) // BATCH)

    with mf.Program(seed=0) as program:
        table = mf.parameter("table", [len(vocabulary), WIDTH], init=mf.initializer.Normal(std=0.05))
        scores = encode("query", table) @ encode("document", table).T
        relevant = mf.data("asked", [-1], "int64")[:, None] == mf.data("intent", [-1], "int64")
        ndcg = L.ndcg(as_lists(scores), as_lists(relevant), k=10).mean()
        loss = L.cross_entropy(SHARPNESS * scores, relevant / relevant.sum(axis=1, keepdims=True))
        mf.optimizer.Adam(mf.optimizer.cosine_decay(RATE, EPOCHS * steps)).minimize(loss)

    executor = mf.Executor("cpu")
    for _ in (progress := trange(EPOCHS, unit="epoch")):
        # Sorted by intent in two random orders, the questions line up in pairs of one intent.
        left, right = (np.lexsort([rng.random(len(train)), intents]) for _ in range(2))
        pairs = {"query": documents[left], "asked": intents[left]}
        feeds = mf.batches(pairs | {"document": documents[right], "intent": intents[right]}, BATCH, seed=rng)
        progress.set_postfix(loss=np.mean([float(executor.run(program, feed, [loss])[0]) for feed in feeds]))

    feed = {
        "query": as_ids(test[:, 0], vocabulary),
        "asked": test_intents,
        "document": documents,
        "intent": intents,
    }
    (figure,) = executor.run(program.clone(for_test=True), feed, [ndcg])
    print(f"{'Validation' if validate else 'Test'} NDCG@10: {float(figure):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of the CSV files")
    parser.add_argument("--validate", action="store_true", help="score a fifth of train instead of test")
    main(**vars(parser.parse_args()))
