"""Part-of-speech tagging on Universal Dependencies: a bidirectional LSTM and a CRF, with no padding.

    python examples/tagger.py FOLDER

FOLDER holds a treebank's *-train.conllu, *-dev.conllu and *-test.conllu, gzipped or not. The settings were
chosen on the dev split of UD English EWT 2.5 (github.com/UniversalDependencies/UD_English-EWT; Silveira
et al., 2014; CC BY-SA 4.0).

Characters come with a two-level LoD: sentences of words of characters. An LSTM runs along each word, and
pooling its states removes that level, which leaves one row for each word and the sentences' LoD.
"""

import argparse
import gzip
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

import miniflow as mf
from miniflow import layers as L

CHAR_WIDTH, CHAR_STATE, WORD_WIDTH, WORD_STATE = 32, 64, 64, 128
BATCH, RATE, DROPOUT = 32, 0.005, 0.4
UNKNOWN = 0

Sentence = list[tuple[str, str]]  # words, with their tags
Columns = dict[str, mf.LoDTensor]


def read(folder: Path, split: str) -> list[Sentence]:
    paths = sorted(folder.glob(f"*-{split}.conllu")) or sorted(folder.glob(f"*-{split}.conllu.gz"))
    if len(paths) != 1:
        raise SystemExit(f"expected one *-{split}.conllu or .conllu.gz in {folder}, but found {len(paths)}")
    sentences: list[Sentence] = [[]]
    with (gzip.open if paths[0].suffix == ".gz" else open)(paths[0], "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            fields = line.rstrip("\n").split("\t")
            if not line.strip():
                sentences.append([])
            elif len(fields) != 10 and not line.startswith("#"):
                raise SystemExit(f"{paths[0]}:{number}: expected 10 columns, but found {len(fields)}")
            elif fields[0].isdecimal():  # not a comment, a multiword token or an empty node
                sentences[-1].append((fields[1], fields[3]))
    if not any(sentences):
        raise SystemExit(f"{paths[0]} has no sentences")
    return list(filter(None, sentences))


def numbered(items: Iterable[str], least: int) -> dict[str, int]:
    """Ids from 1 for the items seen at least so often. The rest teach the model about UNKNOWN."""
    kept = [item for item, count in Counter(items).items() if count >= least]
    return {item: id for id, item in enumerate(kept, 1)}


class Vocabulary:
    def __init__(self, train: list[Sentence]) -> None:
        words = [word for sentence in train for word, _ in sentence]
        self.words = numbered(map(str.lower, words), least=3)
        self.chars = numbered("".join(words), least=3)
        self.tags = {tag: id for id, tag in enumerate(sorted({tag for s in train for _, tag in s}))}

    def encode(self, sentences: list[Sentence]) -> Columns:
        """A tag that training never saw becomes -1, which no prediction equals."""
        words = [[self.words.get(word.lower(), UNKNOWN) for word, _ in s] for s in sentences]
        chars = [[[self.chars.get(char, UNKNOWN) for char in word] for word, _ in s] for s in sentences]
        tags = [[self.tags.get(tag, -1) for _, tag in s] for s in sentences]
        return {
            "words": mf.LoDTensor.from_sequences(words),
            "chars": mf.LoDTensor.from_sequences(chars, lod_level=2),
            "tags": mf.LoDTensor.from_sequences(tags),
        }


def both_ways(x: mf.Variable, width: int) -> list[mf.Variable]:
    """The states of an LSTM that reads forwards, and of one that reads backwards."""
    return [
        L.dynamic_lstm(L.fc(x, 4 * width, bias=False), 4 * width, is_reverse=reverse)[0]
        for reverse in (False, True)
    ]


def build(vocabulary: Vocabulary, seed: int) -> tuple[mf.Program, mf.Variable, mf.Variable]:
    """The training program, its loss, and the best tags."""
    tag_count, small = len(vocabulary.tags), mf.initializer.Normal(std=0.1)
    with mf.Program(seed=seed) as program:
        chars = mf.data("chars", [-1], "int64", lod_level=2)
        words = mf.data("words", [-1], "int64", lod_level=1)
        tags = mf.data("tags", [-1], "int64", lod_level=1)

        ahead, back = both_ways(L.embedding(chars, [len(vocabulary.chars) + 1, CHAR_WIDTH]), CHAR_STATE)
        meaning = L.embedding(words, [len(vocabulary.words) + 1, WORD_WIDTH], init=small)
        x = L.concat([meaning, L.sequence_last_step(ahead), L.sequence_first_step(back)], axis=1)
        context = L.concat(both_ways(L.dropout(x, DROPOUT), WORD_STATE), axis=1)
        emission = L.fc(L.dropout(context, DROPOUT), tag_count)

        transition = mf.parameter("transition", [tag_count + 2, tag_count], init=0)
        best = L.crf_decoding(emission, transition)
        loss = L.mean(L.linear_chain_crf(emission, transition, tags))
        mf.optimizer.Adam(mf.data("rate", [1])).minimize(loss)
    return program, loss, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of the treebank's CoNLL-U files")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.epochs < 1 or args.seed < 0:
        parser.error("--epochs must be 1 or more, and --seed 0 or more")

    start = time.perf_counter()
    splits = [read(args.folder, split) for split in ("train", "dev", "test")]
    vocabulary = Vocabulary(splits[0])
    train, dev, test = map(vocabulary.encode, splits)
    program, loss, best = build(vocabulary, args.seed)
    executor, inference = mf.Executor(args.device), program.clone(for_test=True)

    def accuracy(split: Columns) -> float:
        right = [
            np.asarray(executor.run(inference, feed, [best])[0]).ravel() == feed["tags"].data
            for feed in mf.batches(split, 256, shuffle=False)
        ]
        return float(np.concatenate(right).mean())

    rng, steps = np.random.default_rng(args.seed), -(-len(splits[0]) // BATCH)
    rates = iter(np.linspace(RATE, 0, args.epochs * steps, endpoint=False, dtype=np.float32)[:, None])
    for epoch in range(1, args.epochs + 1):
        feeds = tqdm(mf.batches(train, BATCH, seed=rng), f"epoch {epoch}", steps, leave=False, disable=None)
        losses = [float(executor.run(program, feed | {"rate": next(rates)}, [loss])[0]) for feed in feeds]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, dev accuracy {accuracy(dev):.4f}", flush=True)
    print(f"test accuracy {accuracy(test):.4f}, after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
