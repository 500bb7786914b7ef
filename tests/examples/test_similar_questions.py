"""The similar-questions example, end to end on a data set of three made-up intents."""

import csv
import gzip
import runpy

import pytest
from support import ROOT

example = runpy.run_path(str(ROOT / "examples/similar_questions.py"))
main, read = example["main"], example["read"]
INTENTS = "card", "transfer", "refund"


def write(path, opener, encoding, count):
    rows = [
        (f'Where is my "{intent}",\nnumber {n}, for £5?', intent) for intent in INTENTS for n in range(count)
    ]
    with opener(path, "wt", encoding=encoding, newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])


def test_it_learns_from_plain_and_gzipped_files(tmp_path, capsys):
    write(tmp_path / "train.csv.gz", gzip.open, "utf-8", 12)
    write(tmp_path / "test.csv", open, "utf-8-sig", 20)
    main(tmp_path, validate=False)
    assert capsys.readouterr().out.split()[-1] == "1.000"


def test_it_names_a_missing_or_foreign_file(tmp_path):
    with pytest.raises(SystemExit, match=r"train\.csv or train\.csv\.gz"):
        main(tmp_path, validate=False)
    (tmp_path / "train.csv").write_text("question,answer\nhello,greeting\n")
    with pytest.raises(SystemExit, match="header"):
        main(tmp_path, validate=False)


def test_it_passes_over_empty_rows_and_stray_spaces(tmp_path):
    (tmp_path / "train.csv").write_text('Category, Text \n,\ncard , "Lost, or stolen"\n  \n')
    assert read(tmp_path, "train").tolist() == [["Lost, or stolen", "card"]]


@pytest.mark.parametrize("row", ["Lost, or stolen,card", "Lost,", "Lost"])
def test_it_names_a_row_with_too_many_or_too_few_values(tmp_path, row):
    (tmp_path / "train.csv").write_text(f"text,category\n{row}\n")
    with pytest.raises(SystemExit, match=r"train\.csv:2: .*Lost"):
        read(tmp_path, "train")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_it_takes_the_headers_delimiter(tmp_path, delimiter):
    rows = [["Lost, or stolen; help", "card"], ["One, two, three", "count"]]
    with open(tmp_path / "train.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["text", "category"], *rows])
    assert read(tmp_path, "train").tolist() == rows
