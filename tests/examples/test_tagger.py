"""How the tagger reads CoNLL-U."""

import pytest
from tagger import read


def line(id, word, tag):
    return "\t".join([id, word, "_", tag, *"______"]) + "\n"


TWO_WORDS = line("1", "do", "AUX") + line("2", "n't", "PART")


def test_it_reads_only_words(tmp_path):
    first = "# text = don't\n" + line("1-2", "don't", "_") + TWO_WORDS + line("2.1", "go", "VERB")
    (tmp_path / "a-train.conllu").write_text(first + "\t\t\n" + line(" 1", "# ", "SYM"))
    assert read(tmp_path, "train") == [[("do", "AUX"), ("n't", "PART")], [("#", "SYM")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO_WORDS * 2, "3: expected word 3"),
        (TWO_WORDS.replace("\n", "\n\n"), "3: expected word 1"),
        (TWO_WORDS.replace("\t", ";"), "1: .*between tabs, but found '1;do"),
        (line("1.0", "do", "AUX"), "1: expected word 1"),
        (line("1", "do", ""), "1: .*its tag"),
    ],
)
def test_it_names_a_line_that_it_would_misread(tmp_path, text, message):
    (tmp_path / "a-train.conllu").write_text(text)
    with pytest.raises(SystemExit, match=rf"a-train\.conllu:{message}"):
        read(tmp_path, "train")
