"""Learn to rank web search results from their features, with one sequence for each query.

    python examples/learning_to_rank.py FOLDER [--cross-validate]

FOLDER holds msn1.fold1.train.5k.txt and msn1.fold1.test.5k.txt, gzipped or not. They are samples of
Microsoft's MSLR-WEB data (Qin and Liu, arXiv:1306.2597, CC BY 4.0), from rankeval/test/data in
https://github.com/hpclab/rankeval. The last line printed is NDCG@10.
"""

import argparse
from pathlib import Path

import numpy as np
from text_files import read_lines
from tqdm import trange

import miniflow as mf
from miniflow import layers as L

FEATURES = 136
HIDDEN, DROPOUT, EPOCHS, QUERIES_PER_BATCH, RATE = 128, 0.1, 15, 8, 1e-3  # judged with --cross-validate

Queries = dict[str, mf.LoDTensor]


def parse(label: str, *pairs: str) -> tuple[int, np.ndarray]:
    """A result's query, and a row of its label and its features. Those left out are 0."""
    values = dict(pair.split(":") for pair in pairs)
    if len(values) < len(pairs):
        raise ValueError("a feature is given twice")
    query = int(values.pop("qid"))
    row = np.array([label, *(values.pop(str(number + 1), 0) for number in range(FEATURES))], float)
    if values:
        raise ValueError(f"there is no feature {min(values)}")
    for column in np.flatnonzero(~np.isfinite(row))[:1]:
        raise ValueError(f"feature {column} is {row[column]}" if column else f"the label is {label}")
    return query, row


def read(path: Path) -> Queries:
    """Lines of `label qid:N 1:value 2:value ...`, grouped by query."""
    queries: dict[int, list[np.ndarray]] = {}
    for number, line in enumerate(read_lines(path), 1):
        if fields := line.partition("#")[0].split():
            try:
                query, row = parse(*fields)
            except (KeyError, ValueError) as error:
                expected = f"`label qid:N 1:value ... {FEATURES}:value`"
                found = f"found {line[:30]!r}... ({error!r})"
                raise SystemExit(f"{path}:{number}: expected {expected}, but {found}") from None
            queries.setdefault(query, []).append(row)
    if not queries:
        raise SystemExit(f"{path} has no results")
    table = mf.LoDTensor.from_sequences(list(queries.values()))
    labels, features = np.hsplit(table.data, [1])
    columns = {"features": np.arcsinh(features), "label": labels}  # like a logarithm: features reach 2e8
    return {name: mf.LoDTensor(data.astype("float32"), table.lod) for name, data in columns.items()}


def standardize(x: mf.Variable) -> mf.Variable:
    """Give each feature mean 0 and variance 1 among the results of its own query."""
    x -= L.sequence_expand_as(L.sequence_pool(x, "mean"), x)
    return x / L.sequence_expand_as(L.sqrt(L.sequence_pool(x**2, "mean") + 1e-4), x)


def train_and_judge(train: Queries, held_out: Queries) -> list[float]:
    """NDCG@10 of each held-out query."""
    with mf.Program(seed=0) as program:
        features = mf.data("features", [-1, FEATURES], lod_level=1)
        label = mf.data("label", [-1, 1], lod_level=1)
        hidden = L.fc(L.dropout(standardize(features), DROPOUT), HIDDEN, "tanh")
        score = L.fc(hidden, 1, bias=False)
        ndcg = L.ndcg(score, label, k=10)
        loss = L.mean(L.sequence_rank_loss(score, label, normalize=True))
        mf.optimizer.Adam(RATE).minimize(loss)

    executor = mf.Executor()
    for epoch in (progress := trange(EPOCHS, unit="epoch")):
        feeds = mf.batches(train, QUERIES_PER_BATCH, seed=epoch)
        progress.set_postfix(loss=np.mean([float(executor.run(program, feed, [loss])[0]) for feed in feeds]))
    (figures,) = executor.run(program.clone(for_test=True), held_out, [ndcg])
    return np.ravel(figures).tolist()


def cross_validate(queries: Queries, folds: int = 5) -> list[float]:
    fold_of = np.arange(len(queries["label"])) % folds

    def part(chosen: np.ndarray) -> Queries:
        return {name: column[chosen] for name, column in queries.items()}

    return [x for fold in range(folds) for x in train_and_judge(part(fold_of != fold), part(fold_of == fold))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cross-validate", action="store_true", help="judge on the training queries alone")
    args = parser.parse_args()

    def split(name: str) -> Queries:
        paths = sorted(args.folder.glob(f"*{name}*.txt*"))
        return read(paths[0]) if paths else parser.error(f"{args.folder} has no msn1.fold1.{name}.5k.txt")

    train = split("train")
    figures = cross_validate(train) if args.cross_validate else train_and_judge(train, split("test"))
    print(f"NDCG@10 over {len(figures)} {'held-out' if args.cross_validate else 'test'} queries:")
    print(f"{np.mean(figures):.3f}")


if __name__ == "__main__":
    main()
