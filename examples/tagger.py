"""Part-of-speech tagging on Universal Dependencies: a bidirectional LSTM and a CRF, with no padding.

Characters come with a two-level LoD: sentences of words of characters. An LSTM runs along each word, and
pooling its states removes that level, which leaves one row for each word and the sentences' LoD. The
settings were chosen with --validate, which does not read the test split.

    python examples/tagger.py FOLDER

FOLDER holds *-train.conllu, *-dev.conllu and *-test.conllu, gzipped or not, such as those of release 2.5 of
https://github.com/UniversalDependencies/UD_English-EWT (Silveira et al., 2014; CC BY-SA 4.0).
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from text_files import read_lines
from tqdm import trange

import miniflow as mf
from miniflow import layers as L

CHAR_WIDTH, CHAR_STATE, WORD_WIDTH, WORD_STATE = 32, 64, 64, 128
EPOCHS, BATCH, RATE, DROPOUT, WORD_DROPOUT = 12, 32, 0.005, 0.4, 0.2
UNKNOWN = 0
NOT_A_WORD = re.compile(r"#|\d+-\d+\t|\d+\.[1-9]\d*\t")  # a comment, a multiword token or an empty node

Sentence = list[tuple[str, str]]  # words, with their tags
Columns = dict[str, mf.LoDTensor]


def read(folder: Path, split: str, column: int = 3) -> list[Sentence]:
    """The words with their tags, or with another column of the file."""
    paths = sorted(folder.glob(f"*-{split}.conllu")) or sorted(folder.glob(f"*-{split}.conllu.gz"))
    if len(paths) != 1:
        raise SystemExit(f"expected one *-{split}.conllu or .conllu.gz in {folder}, but found {len(paths)}")
    sentences: list[Sentence] = [[]]
    for number, line in enumerate(map(str.strip, read_lines(paths[0])), 1):
        if not line:
            sentences.append([])
        elif not NOT_A_WORD.match(line):
            fields, position = [field.strip() for field in line.split("\t")], len(sentences[-1]) + 1
            if len(fields) != 10 or fields[0] != str(position) or not fields[column]:
                expected = f"word {position} of a sentence and its tag, in 10 columns between tabs"
                raise SystemExit(f"{paths[0]}:{number}: expected {expected}, but found {line[:60]!r}")
            sentences[-1].append((fields[1], fields[column]))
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
        self.words = numbered(map(str.lower, words), least=2)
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


def build(vocabulary: Vocabulary, steps: int) -> tuple[mf.Program, mf.Variable, mf.Variable]:
    """The training program, its loss, and the number of words that it tags rightly."""
    tag_count, small = len(vocabulary.tags), mf.initializer.Normal(std=0.1)
    with mf.Program(seed=0) as program:
        chars = mf.data("chars", [-1], "int64", lod_level=2)
        words = mf.data("words", [-1], "int64", lod_level=1)
        tags = mf.data("tags", [-1], "int64", lod_level=1)

        ahead, back = both_ways(L.embedding(chars, [len(vocabulary.chars) + 1, CHAR_WIDTH]), CHAR_STATE)
        # Hiding some words teaches the model to tag by spelling and context, as it must for new ones.
        shown = L.dropout(L.fill_like(words.astype("float32"), 1), WORD_DROPOUT) > 0
        meaning = L.embedding(
            L.where(shown, words, UNKNOWN), [len(vocabulary.words) + 1, WORD_WIDTH], init=small
        )
        x = L.concat([meaning, L.sequence_last_step(ahead), L.sequence_first_step(back)], axis=1)
        context = L.concat(both_ways(L.dropout(x, DROPOUT), WORD_STATE), axis=1)
        emission = L.fc(L.dropout(context, DROPOUT), tag_count)

        transition = mf.parameter("transition", [tag_count + 2, tag_count], init=0)
        right = (L.crf_decoding(emission, transition)[:, 0] == tags).sum()
        loss = L.mean(L.linear_chain_crf(emission, transition, tags))
        mf.optimizer.Adam(mf.optimizer.cosine_decay(RATE, steps)).minimize(loss)
    return program, loss, right


def main(folder: Path, validate: bool, epochs: int, device: str) -> None:
    sentences = read(folder, "train")
    vocabulary, steps, rng = Vocabulary(sentences), -(-len(sentences) // BATCH), np.random.default_rng(0)
    train, scored = map(vocabulary.encode, [sentences, read(folder, "dev" if validate else "test")])
    program, loss, right = build(vocabulary, epochs * steps)

    executor = mf.Executor(device)
    for _ in (progress := trange(epochs, unit="epoch")):
        feeds = mf.batches(train, BATCH, seed=rng)
        progress.set_postfix(loss=np.mean([float(executor.run(program, feed, [loss])[0]) for feed in feeds]))

    inference, feeds = program.clone(for_test=True), mf.batches(scored, 256, shuffle=False)
    correct = sum(float(executor.run(inference, feed, [right])[0]) for feed in feeds)
    accuracy = correct / scored["tags"].shape[0]
    print(f"{'Dev' if validate else 'Test'} accuracy: {accuracy:.4f}")


def arguments(description: str, epochs: int) -> dict:
    """The command line of a script that trains on CoNLL-U files, by default for so many epochs."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of the CoNLL-U files")
    parser.add_argument("--validate", action="store_true", help="score dev instead of test")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    if given.epochs < 1:
        parser.error(f"--epochs must be 1 or more, but is {given.epochs}")
    return vars(given)


if __name__ == "__main__":
    main(**arguments(__doc__, EPOCHS))
