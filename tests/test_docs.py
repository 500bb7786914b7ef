"""The Python in the README and docs/ runs, today's and the release's, and what is generated is fresh."""

import re
import subprocess
import sys
from collections import Counter
from itertools import chain
from xml.etree import ElementTree

import pytest
from support import BLOCK, ROOT, blocks
from tiny_encoders import stand_ins

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted((ROOT / "tests/released_docs").glob("*.md"))  # the Python blocks of release 0.1.0's pages
OPTIONAL = re.compile(r"^(?:import|from) (torch|polars|pandas|datasets)\b", re.MULTILINE)
EMULATE = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import emulator; emulator.install()"


def code(page, count):
    """A page's first blocks, with every other line blank so that errors give the page's line numbers."""
    parts = BLOCK.split(page.read_text("utf-8"))[: 2 * count]
    return "".join(f"\n{part}" if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def scripts(page):
    """The whole page, and each start of it that needs less, so that a skip takes only what it must."""
    longest = {}
    for count in range(1, len(blocks(page)) + 1):
        source = code(page, count)
        longest[frozenset(OPTIONAL.findall(source)), 'Executor("cuda' in source] = source
    for (packages, on_cuda), source in longest.items():
        marks = [pytest.mark.needs(package) for package in packages] + [pytest.mark.cuda_emulated] * on_cuda
        name = "+".join([str(page.relative_to(ROOT)), *sorted(packages), *["cuda"] * on_cuda])
        yield pytest.param(source, marks=marks, id=name)


CHANGED_SINCE_RELEASE = [copy for copy in RELEASED if blocks(copy) not in map(blocks, PAGES)]


@pytest.mark.parametrize("source", [*chain.from_iterable(map(scripts, PAGES + CHANGED_SINCE_RELEASE))])
def test_blocks_run_in_order(source, tmp_path, request):
    if request.node.get_closest_marker("cuda_emulated"):
        request.getfixturevalue("emulated")  # which skips if the emulator cannot run
        source = EMULATE + source
    if "pretrained.load" in source:
        stand_ins(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(source, "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_guides_op_takes_at_most_20_lines():
    assert len(blocks(ROOT / "docs/add-an-op.md")[0].splitlines()) <= 20


def test_the_rankers_picture_shows_todays_ops():
    names = {}
    exec(blocks(ROOT / "docs/debugging.md")[0], names)
    shown = Counter(ElementTree.parse(ROOT / "docs/ranker.svg").getroot().itertext())
    for type, count in Counter(operation.type for operation in names["program"].operations).items():
        assert shown[type] == count, "draw docs/ranker.svg again, as docs/debugging.md shows"
