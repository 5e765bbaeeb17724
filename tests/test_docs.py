"""Every example of the manual and of the docstrings runs."""

import doctest
import importlib
import inspect
import re
import shlex

import numpy as np
import pytest

import slabio
from slabio.cli import main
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
    ranks = 3 if page.stem in ("README", "getting-started", "migrating", "simulations") else 0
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


def test_the_commands_of_the_manual(mpi, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    field = np.arange(48.0).reshape(2, 4, 6)
    for step in range(25):
        slabio.save(field + step, f"LW.out.press.{step:05d}.pfb")
    for name in ("slope_x.pfb", "slope_y.pfb", "porosity.pfb"):
        slabio.save(field, name, topology=(1, 2, 1))
    tas = slabio.distribute(np.arange(120.0).reshape(6, 4, 5), dims=("time", "y", "x"))
    slabio.save(tas, "run.nc", "tas")
    slabio.save(tas, "new.zarr", "tas")
    tas.local[[0, 4], [0, 2], [1, 3]] += [1, 2]
    slabio.save({"tas": tas, "depth": field}, "reference.nc")
    page = (ROOT / "docs/cli.md").read_text()
    for line in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        launch, arguments = line.split("slabio ", 1)
        if launch:
            mpi(2, "-m", "slabio", *shlex.split(arguments), cwd=tmp_path)
        else:
            assert main(shlex.split(arguments)) == 0, line
    exchanges = re.findall(r"^\$ slabio (.*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    assert len(exchanges) == page.count("\n$ ")
    for arguments, answer in exchanges:
        capsys.readouterr()
        main(shlex.split(arguments))
        assert capsys.readouterr().out == answer


def test_the_reference_says_of_each_call_whether_it_is_collective():
    page = (ROOT / "docs/reference.md").read_text()
    rows = re.findall(r"^\| (`.*?) \| (?:yes|no|for a|for all)\b", page, re.MULTILINE)
    listed = set(re.findall(r"`(?:\w*\.)?(\w+)", " ".join(rows)))
    names = {name for name in slabio.__all__ if inspect.isfunction(getattr(slabio, name))}
    for kind in (slabio.DistArray, slabio.Dataset, slabio.Variable, slabio.Layout, slabio.Writer):
        names |= {name for name in vars(kind) if not name.startswith("_")}
    assert names - listed == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"
