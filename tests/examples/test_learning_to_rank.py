"""The example, on made-up files in which feature 2 gives the label away."""

import gzip
import runpy

import numpy as np
import pytest
from support import ROOT

EXAMPLE = ROOT / "examples" / "learning_to_rank.py"
read = runpy.run_path(str(EXAMPLE))["read"]


def lines(queries, seed):
    labels = np.random.default_rng(seed).integers(5, size=(queries, 30))
    return [
        f"{n} qid:{query} 2:{n * 1e6} 136:{i}" for query, row in enumerate(labels) for i, n in enumerate(row)
    ]


def test_it_learns_from_gzipped_and_plain_files(tmp_path, monkeypatch, capsys):
    train, test = " \r\n".join(lines(80, seed=0)), " # a comment\n\n".join(lines(5, seed=1))
    (tmp_path / "msn1.fold1.train.5k.txt.gz").write_bytes(gzip.compress(train.encode()))
    (tmp_path / "msn1.fold1.test.5k.txt").write_text(test)
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    title, figure = capsys.readouterr().out.splitlines()
    assert "5 test queries" in title
    assert 0.95 < float(figure) <= 1


def test_it_groups_scattered_results_after_a_byte_order_mark(tmp_path):
    (tmp_path / "train.txt").write_text("2\tqid:7\t1:1\n1 qid:3 136:1\n0 qid:7\n", "utf-8-sig")
    queries = read(tmp_path / "train.txt")
    assert queries["label"].tolist() == [[[2], [0]], [[1]]]
    assert np.argwhere(queries["features"].data).tolist() == [[0, 0], [2, 135]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no results"),
        ("\n1 qid:1 0:5", ":2: .*no feature 0"),
        ("1 qid:1 137:5", "no feature 137"),
        ("1 1:5 2:5", "KeyError.*qid"),
        ("1 qid:1 1:0,5", "0,5"),
        ("1 qid:1 2:nan", r"train\.txt:1: .*feature 2 is nan"),
        ("1 qid:1 2:1e999", "feature 2 is inf"),
        ("nan qid:1 2:1", "label is nan"),
        ("1 qid:1 2:1 2:3", "given twice"),
        ("1;qid:1;2:1", "found '1;qid:1;2:1'"),
    ],
)
def test_it_names_what_it_cannot_read(tmp_path, text, message):
    (tmp_path / "train.txt").write_text(text)
    with pytest.raises(SystemExit, match=message):
        read(tmp_path / "train.txt")
