"""Every example of the manual and of the docstrings runs, and prints what is shown.

A page's ``python`` blocks run in order, as one script. A ``text`` block right after one is what
rank 0 prints, with ``...`` for any text. In a ``console`` block, commands of slabio are followed by
their output. A ``py`` block needs something that the tests lack, and does not run.
"""

import doctest
import importlib
import inspect
import re
import shlex

import numpy as np
import pytest

import slabio
import slabio.heat
import slabio.plugins
from slabio.cli import main
from slabio.file_formats import registry
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>>" in path.read_text()]
RANKS = {"README": 3, "getting-started": 2, "layouts": 3, "migrating": 3, "simulations": 3}
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n?```text\n(.*?)^```)?", re.S | re.M)
EXCHANGE = re.compile(r"^\$ slabio (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
PRELUDE = """
import os, sys, slabio, slabio.cli
sys.stdout = open(os.devnull, "w") if slabio.world().rank else sys.stdout
"""


def examples(page):
    """The code of each example, and its output or None."""
    found = []
    for kind, body, output in (match.groups() for match in EXAMPLE.finditer(page.read_text())):
        if kind == "python":
            found.append((body, output))
        elif page.name != "cli.md":
            for line, answer in EXCHANGE.findall(body):
                found.append((f"assert slabio.cli.main({shlex.split(line)}) < 2\n", answer))
    return found


def assert_shows(shown, printed, code):
    printed = re.sub(r" +\n", "\n", printed)
    matches = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
    assert matches, f"{code}\nprints\n{printed}\nand not\n{shown}"


def printed_by(page, mpi, folder):
    script = PRELUDE + 'print("\\f", end="")\n'.join(code for code, _ in examples(page))
    (folder / "page.py").write_text(script)
    return mpi(RANKS.get(page.stem, 0), "page.py", cwd=folder).stdout.split("\f")


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page(page, mpi, tmp_path):
    outputs = printed_by(page, mpi, tmp_path)
    for (code, shown), printed in zip(examples(page), outputs, strict=True):
        if shown is not None:
            assert_shows(shown, printed, code)


@pytest.mark.parametrize(
    "path", SOURCES, ids=lambda path: str(path.relative_to(ROOT / "src/slabio"))
)
def test_the_examples_of_the_docstrings(path, tmp_path, monkeypatch):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for prefix, library in (("slabio.heat", "heat"), ("slabio.gemseo", "gemseo")):
        if name.startswith(prefix):
            pytest.importorskip(library)
    monkeypatch.setattr(registry, "_registered", {})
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
    slabio.save(field, "porosity.pfb", topology=(1, 2, 1))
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
    exchanges = EXCHANGE.findall(page)
    assert len(exchanges) == page.count("\n$ ")
    for arguments, answer in exchanges:
        capsys.readouterr()
        main(shlex.split(arguments))
        assert_shows(answer, capsys.readouterr().out, arguments)


def public_names():
    """Each name that has a page under api/, with its object."""
    modules = {"": slabio, "heat.": slabio.heat, "plugins.": slabio.plugins}
    return {at + name: getattr(m, name) for at, m in modules.items() for name in m.__all__}


def test_every_public_name_and_member_has_a_docstring():
    members = {
        f"{name}.{key}": member
        for name, kind in public_names().items()
        if inspect.isclass(kind)
        for key, member in vars(kind).items()
        if key[0] != "_" and (inspect.isfunction(member) or hasattr(member, "__get__"))
    }
    everything = public_names() | members
    assert [name for name, member in everything.items() if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", [name for name in slabio.__all__ if name.islower()])
def test_a_function_has_an_example_and_says_whether_it_is_collective(name):
    text = inspect.getdoc(getattr(slabio, name))
    assert ">>>" in text
    assert "collective" in text.lower()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        if api := re.fullmatch(r"(?:docs/)?api/(.*)\.md", name):
            assert api[1] in {*public_names(), "plugins.testing.PluginTests"}
            continue
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_installs_slabio_from_an_index(page):
    """No package index has slabio, so such a command would fail, or install a stranger's."""
    assert not re.search(r"""pip install ["']?slabio(?!-\d|-\*)""", page.read_text())


@pytest.mark.parametrize("page", ["architecture.md", "internals.md"])
def test_the_source_files_that_a_page_names_exist(page):
    files = [str(path) for path in (ROOT / "src/slabio").rglob("*")]
    files += [str(path) for path in (ROOT / "tests").rglob("*.py")]
    named = re.findall(r"`([\w/]+\.(?:py|c|h))`", (ROOT / "docs" / page).read_text())
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
