"""Every Python example in the README and the manual runs, every link resolves, and the reference is current."""

import re
import runpy
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks" / "README.md"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_examples_run_in_order_in_an_empty_directory(page, tmp_path, monkeypatch):
    text, module = page.read_text("utf-8"), ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look their module up
    examples = list(EXAMPLE.finditer(text))
    assert examples
    for example in examples:
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback names the page's own line
        exec(compile(lines_above + dedent(example[1]), page, "exec"), vars(module))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    links = [
        (page.name, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    ]
    assert len(links) > 50
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in list_anchors(link[1]))]
    assert not broken


def test_reference_matches_the_docstrings():
    generator = runpy.run_path(ROOT / "docs" / "generate_reference.py")
    assert generator["REFERENCE_PATH"].read_text("utf-8") == generator["build_reference"](), "Run `make reference`."
