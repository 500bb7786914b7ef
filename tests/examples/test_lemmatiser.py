"""The lemmatiser, end to end on a made-up language whose plurals end in "s"."""

from itertools import product

import lemmatiser


def write(path, stems):
    pairs = [(stem + ending, stem) for stem in stems for ending in ("", "s")]
    path.write_text("\n".join("\t".join(["1", form, lemma, *"_" * 7]) + "\n" for form, lemma in pairs))


def test_it_beats_copying_on_words_that_it_has_not_seen(tmp_path, capsys):
    stems = ["".join(letters) for length in (2, 3, 4) for letters in product("abcd", repeat=length)]
    write(tmp_path / "a-train.conllu", [stem for index, stem in enumerate(stems) if index % 7])
    write(tmp_path / "a-test.conllu", stems[::7])
    lemmatiser.main(tmp_path, validate=False, epochs=12, device="cpu")
    name, figures = capsys.readouterr().out.splitlines()[-1].split(": ", 1)
    assert name == "Test accuracy, unseen words" and figures.endswith("(copying: 0.5000)")
    assert float(figures.split()[0]) > 0.95
