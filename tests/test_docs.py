"""The Python in the README and docs/ runs, and what is generated is fresh."""

import re
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
from support import BLOCK, ROOT, blocks

from miniflow.core import catalog

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EMULATE = (
    f"import sys; sys.path.append({str(ROOT / 'tests')!r}); "
    "import emulator.cupy; sys.modules['cupy'] = emulator.cupy"
)


def code(page):
    """A page's Python, with every other line blank so that errors give the page's line numbers."""
    parts = BLOCK.split(page.read_text("utf-8"))
    return "".join(f"\n{part}" if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_blocks_run_in_order(page, tmp_path, request):
    script, source = tmp_path / f"{page.name}.py", code(page)
    if 'Executor("cuda' in source:
        request.getfixturevalue("emulated")  # which skips if the emulator cannot run
        source = EMULATE + source
    script.write_text(source, "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_op_reference_is_fresh():
    fresh = (ROOT / "docs/ops.md").read_text("utf-8") == catalog.markdown() + "\n"
    assert fresh, "run: python -m miniflow ops --markdown > docs/ops.md"


def test_the_guides_op_takes_at_most_40_lines():
    assert len(blocks(ROOT / "docs/add-an-op.md")[0].splitlines()) <= 40


def test_the_rankers_picture_shows_todays_ops():
    names = {}
    exec(blocks(ROOT / "docs/debugging.md")[0], names)
    shown = Counter(ElementTree.parse(ROOT / "docs/ranker.svg").getroot().itertext())
    for type, count in Counter(operation.type for operation in names["program"].operations).items():
        assert shown[type] == count, "draw docs/ranker.svg again, as docs/debugging.md shows"
