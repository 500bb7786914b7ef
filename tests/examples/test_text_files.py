"""Every example, on its file as other programs save it."""

import gzip
import unicodedata

import learning_to_rank
import pytest
import similar_questions
import tagger

EXAMPLES = {
    "train.csv": (
        "text,category\ncafé,fee\n",
        lambda path: similar_questions.read(path.parent, "train").tolist(),
    ),
    "a-train.conllu": ("1\tcafé\t_\tNOUN" + "\t_" * 6, lambda path: tagger.read(path.parent, "train")),
    "train.txt": ("2 qid:1 1:0.5 # café\n", lambda path: learning_to_rank.read(path)["features"].tolist()),
}
pytestmark = pytest.mark.parametrize("name", EXAMPLES)


def test_decomposed_accents_and_line_ends_change_nothing(name, tmp_path):
    (text, read), path = EXAMPLES[name], tmp_path / name
    path.write_text(text, "utf-8")
    clean = read(path)
    path.write_text(unicodedata.normalize("NFD", text), "utf-8-sig", newline="\r\n")
    assert read(path) == clean


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause(name, encoding, tmp_path):
    (text, read), path = EXAMPLES[name], tmp_path / name
    path.write_text(text, encoding)
    with pytest.raises(SystemExit, match=f"{name} is not UTF-8.*save it as UTF-8"):
        read(path)


@pytest.mark.parametrize("damaged", [lambda data: gzip.compress(data)[:-12], lambda data: data])
def test_a_damaged_archive_is_named(name, damaged, tmp_path):
    (text, read), path = EXAMPLES[name], tmp_path / f"{name}.gz"
    path.write_bytes(damaged(text.encode()))
    with pytest.raises(SystemExit, match=f"cannot read .*{name}"):
        read(path)
