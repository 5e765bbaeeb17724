"""Every example of the manual and of the docstrings runs."""

import doctest
import importlib
import re

import numpy as np
import pytest

import slabio
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>>" in path.read_text()]


def examples(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_of_a_page(page, mpi, tmp_path):
    ranks = 3 if page.name in ("README.md", "getting-started.md", "migrating.md") else 0
    (tmp_path / "page.py").write_text(examples(page))
    mpi(ranks, "page.py", cwd=tmp_path)


@pytest.mark.parametrize(
    "path", SOURCES, ids=lambda path: str(path.relative_to(ROOT / "src/slabio"))
)
def test_the_examples_of_the_docstrings(path, tmp_path, monkeypatch):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    if name.startswith("slabio.heat"):
        pytest.importorskip("heat")
    names = {**vars(importlib.import_module(name)), "slabio": slabio, "np": np}
    for number, text in enumerate(re.findall(r'"""(.*?)"""', path.read_text(), re.DOTALL)):
        if ">>>" in text:
            (tmp_path / str(number)).mkdir()
            monkeypatch.chdir(tmp_path / str(number))
            test = doctest.DocTestParser().get_doctest(text, dict(names), name, str(path), 0)
            assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
