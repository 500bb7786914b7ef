"""The fine-tuning example, end to end on a tiny checkpoint and three made-up intents."""

import shutil

import fine_tune_encoder as example
import pytest
from tiny_encoders import Tiny

QUESTIONS = {"my card": "card", "lost cafe?": "lost", "is is": "other"}


def test_it_learns_and_serves_without_the_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(example, "RATE", 0.01)
    Tiny(tmp_path / "tiny").add_modules(Pooling={})
    rows = [f"{text}{' my' * count},{intent}" for text, intent in QUESTIONS.items() for count in range(4)]
    for split in "train", "test":
        (tmp_path / f"{split}.csv").write_text("\n".join(["text,category", *rows * 3]))
    arguments = tmp_path, str(tmp_path / "tiny"), tmp_path / "out", 60, None
    example.main(*arguments)
    before, accuracy, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert before < after and accuracy == 1
    with pytest.raises(SystemExit, match="not empty"):
        example.main(*arguments)
    shutil.rmtree(tmp_path / "tiny")
    assert example.classify(tmp_path / "out", list(QUESTIONS)).tolist() == list(QUESTIONS.values())
