"""Word forms to lemmas, letter by letter: an encoder, and a decoder with attention and a beam.

One function is the decoder's step. `scan` runs it along each lemma to train, and `beam_search` runs it to
decode. The model sees a word alone, without its sentence. The settings were chosen with --validate, which
does not read the test split.

    python examples/lemmatiser.py FOLDER

FOLDER is as for tagger.py, such as release 2.5 of https://github.com/UniversalDependencies/UD_English-EWT
(Silveira et al., 2014; CC BY-SA 4.0).
"""

from collections import Counter
from pathlib import Path

import numpy as np
from tagger import arguments, numbered, read
from tqdm import trange

import miniflow as mf
from miniflow import layers as L

LETTER_WIDTH, STATE = 48, 64
EPOCHS, BATCH, RATE, DROPOUT, BEAM = 8, 64, 0.005, 0.1, 4
LEMMA_COLUMN = 2
EDGE = 0  # the id before a word's first letter, after its last, and of a letter that training never saw


def pairs_in(folder: Path, split: str) -> list[tuple[str, str]]:
    return [pair for sentence in read(folder, split, LEMMA_COLUMN) for pair in sentence]


def encode(words: list[str], letters: dict[str, int]) -> mf.LoDTensor:
    return mf.LoDTensor.from_sequences([[*(letters.get(letter, EDGE) for letter in w), EDGE] for w in words])


def build(letter_count: int, steps: int, max_length: int) -> tuple[mf.Program, mf.Variable, mf.Variable]:
    """The training program, its loss, and the likeliest lemmas of each form."""
    with mf.Program(seed=0) as program:
        form, lemma = (mf.data(name, [-1], "int64", lod_level=1) for name in ("form", "lemma"))
        table = mf.parameter("letters", [letter_count, LETTER_WIDTH], init=mf.initializer.Normal(std=0.5))

        spelling = table[form]
        ahead, back = (
            L.dynamic_gru(L.fc(spelling, 3 * STATE // 2, bias=False), STATE // 2, is_reverse=reverse)
            for reverse in (False, True)
        )
        encoded = L.dropout(L.concat([ahead, back], axis=1), DROPOUT)
        values, places = L.concat([encoded, spelling], axis=1), L.sequence_positions(form).astype("float32")
        summary = L.concat([L.sequence_last_step(ahead), L.sequence_first_step(back)], axis=1)
        start = (
            L.fc(summary, STATE, "tanh"),
            L.fill_constant([1, values.shape[1]], 0),
            L.fill_constant([1], 0),
        )

        def step(state: tuple[mf.Variable, ...], previous: mf.Variable) -> tuple:
            """The state is a GRU's, what the last step attended to, and the number of letters so far."""
            h, context, written = state
            given = L.fc(table[previous], 3 * STATE, name="letter") + L.fc(context, 3 * STATE, name="context")
            x_r, x_z, x_n = L.split(given, 3, axis=1)
            h_r, h_z, h_n = L.split(L.fc(h, 3 * STATE, name="recurrent"), 3, axis=1)
            h += L.sigmoid(x_z + h_z) * (L.tanh(x_n + L.sigmoid(x_r + h_r) * h_n) - h)
            query = L.sequence_expand_as(L.fc(h, STATE, name="query"), encoded)
            distance = places - L.sequence_expand_as(written, places)  # most letters keep their place
            weights = L.sequence_softmax((encoded * query).sum(axis=1) / STATE**0.5 - 2 * distance * distance)
            context = L.sequence_pool(values * weights[:, None], "sum")
            logits = L.fc(L.concat([h, context], axis=1), letter_count, name="out")
            return (h, context, written + 1), L.log_softmax(logits)

        _, log_probabilities = L.scan(step, start, L.sequence_shift(lemma, 1, EDGE))
        loss = L.mean(L.softmax_with_cross_entropy(log_probabilities, lemma))
        found, _ = L.beam_search(step, start, EDGE, EDGE, BEAM, max_length)
        mf.optimizer.Adam(mf.optimizer.cosine_decay(RATE, steps), clip_norm=1.0).minimize(loss)
    return program, loss, found


def main(folder: Path, validate: bool, epochs: int, device: str) -> None:
    split = "dev" if validate else "test"
    counts, scored = Counter(pairs_in(folder, "train")), pairs_in(folder, split)
    usual = dict(pair for pair, _ in reversed(counts.most_common()))  # each form's commonest lemma
    # New words are like rare ones, not like "the", so a common word is repeated only a few times.
    lessons = [pair for pair in usual.items() for _ in range(1 + int(np.log(counts[pair]) / np.log(4)))]
    letters = numbered("".join([*usual, *usual.values()]), least=1)
    train = {name: encode([pair[i] for pair in lessons], letters) for i, name in enumerate(["form", "lemma"])}
    steps, rng = -(-len(lessons) // BATCH), np.random.default_rng(0)
    program, loss, found = build(len(letters) + 1, epochs * steps, max(map(len, usual.values())) + 1)

    executor = mf.Executor(device)
    for _ in (progress := trange(epochs, unit="epoch")):
        feeds = mf.batches(train, BATCH, seed=rng)
        progress.set_postfix(loss=np.mean([float(executor.run(program, feed, [loss])[0]) for feed in feeds]))

    forms = sorted({form for form, _ in scored}, key=lambda form: (len(form), form))
    spelt = ["", *letters]  # the letter of each id
    inference = program.prune(found)
    feeds = mf.batches({"form": encode(forms, letters)}, BATCH, shuffle=False)
    beams = [beam for feed in feeds for beam in executor.run(inference, feed, [found])[0].tolist()]
    best = {form: "".join(spelt[id] for id in beam[0]) for form, beam in zip(forms, beams, strict=True)}
    for name, words in ("all", scored), ("unseen", [pair for pair in scored if pair[0] not in usual]):
        if words:
            model, copying = np.mean([(best[form] == lemma, form == lemma) for form, lemma in words], axis=0)
            print(f"{split.title()} accuracy, {name} words: {model:.4f} (copying: {copying:.4f})")


if __name__ == "__main__":
    main(**arguments(__doc__, EPOCHS))
