import json
import math
import subprocess
import sys

import numpy as np
import pytest

import miniflow as mf
from miniflow.cli import main
from miniflow.demo import app
from miniflow.demo.corpus import Function, documented_functions, hold_out, source_files
from miniflow.demo.metrics import bm25, mean_reciprocal_rank
from miniflow.demo.text import Vocabulary, terms

SOURCE = '''
def undocumented():
    return 1

class Reader:
    async def read_row(self,
                       size):
        """Read one row
        of a.csv file. Secret words follow.
        """
        return self.rows[size]
'''
ANIMALS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]


@pytest.fixture
def zoo(monkeypatch):
    functions = [Function(name, "feed", f"Feed the {name}.", f"def feed(): {name}.eat()") for name in ANIMALS]
    monkeypatch.setattr(app, "standard_library", lambda: functions)
    monkeypatch.setattr(app, "TEST_PAIRS", 2)
    return functions


def test_a_document_leaves_out_the_docstring_that_its_query_comes_from():
    (function,) = documented_functions("sheets", SOURCE)
    assert (function.full_name, function.summary) == ("sheets.Reader.read_row", "Read one row of a.csv file.")
    assert function.code.split() == ["async", "def", "read_row(self,", "size):", "return", "self.rows[size]"]


def test_tests_and_installed_packages_are_not_read(tmp_path):
    for name in "a.py", "a.txt", "b/c.py", "b/tests/d.py", "test/e.py", "site-packages/f.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(source_files(tmp_path)) == [tmp_path / "a.py", tmp_path / "b/c.py"]


def test_no_module_is_in_both_training_and_test():
    functions = [Function(ANIMALS[i % 8], f"f{i}", "", "") for i in range(80)]
    train, test = hold_out(functions, 25)
    assert (len(train), len(test)) == (50, 25)
    assert not {functions[i].module for i in train} & {functions[i].module for i in test}
    with pytest.raises(mf.MiniflowError, match="too few"):
        hold_out(functions, 80)


def test_terms_split_names_and_meet_abbreviations():
    assert terms("HTTPServer.make_directory(dir)") == [
        "http",
        "htt",
        "server",
        "ser",
        "make",
        "mak",
        "direct",
        "dir",
    ]
    vocabulary = Vocabulary()
    assert vocabulary.add(["a b", "b c"]).tolist() == [[0, 1], [1, 2]]
    assert vocabulary.look_up(["c z a", "z"]).tolist() == [[2, 0], []]


def test_ties_earn_the_rank_of_chance():
    assert mean_reciprocal_rank(np.array([[2.0, 1.0], [3.0, 0.0]])) == 0.75
    assert mean_reciprocal_rank(np.zeros((4, 4))) == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / 4)


def test_bm25_follows_its_formula():
    documents = mf.LoDTensor.from_sequences([[0, 0, 1], [1], [2, 7]])
    scores = bm25(mf.LoDTensor.from_sequences([[0, 5]]), documents)
    expected = math.log(1 + 2.5 / 1.5) * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2))
    np.testing.assert_allclose(scores, [[expected, 0, 0]])


def test_the_demo_learns_on_the_standard_library():
    command = [sys.executable, "-m", "miniflow", "demo", "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert figures.keys() == {"mrr", "mrr_untrained", "mrr_bm25"}
    assert figures["mrr"] >= max(0.30, figures["mrr_untrained"] + 0.05)


def test_a_query_is_answered(zoo, capsys):
    assert main(["demo", "the", "fox"]) == 0
    assert capsys.readouterr().out.partition("'the fox'\n")[2].split()[0] == "fox.feed"
    assert main(["demo", "--json", "gnu"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0] == "gnu.feed"


@pytest.mark.parametrize("query", ["", "zebra", "読む\x1b[2J"])
def test_a_query_of_unknown_words_finds_nothing(zoo, capsys, query):
    assert main(["demo", query]) == 0
    assert capsys.readouterr().out.endswith(f"{query!r}\n  The standard library has none of these words.\n")


def test_an_unknown_device_is_a_message_not_a_traceback(zoo, capsys):
    assert main(["demo", "--device", "abacus"]) == 1
    assert "abacus" in capsys.readouterr().err
