"""The example, on made-up files in which feature 2 gives the label away."""

import gzip
import runpy
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "examples" / "learning_to_rank.py"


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
