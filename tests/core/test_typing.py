"""mypy sees an op's signature through `@op`."""

import re
import subprocess
import sys

import pytest
from support import ROOT

USER = """\
import miniflow as mf
from miniflow import layers

x = mf.data("x", [-1, 4], lod_level=1)
right: mf.Variable = layers.add_position_encoding(x, alpha=1.0, beta=0.5)
layers.add_position_encoding(x, alhpa=1.0)
layers.add_position_encoding(x, alpha="1.0")
"""


def test_mypy_rejects_a_misspelt_or_mistyped_attribute(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"user.py:(\d+): error.*\[(.*)\]", report) == [("6", "call-arg"), ("7", "arg-type")]
