"""Finding plug-ins, and what a broken one costs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import slabio
from slabio import plugins
from slabio.cli import main
from slabio.file_formats import registry
from tests.support import ROOT

GOOD = """
from slabio import plugins
class Format(plugins.Plugin):
    name, suffixes = "good", (".good",)
    def inspect(self, file):
        return plugins.Contents({"a": plugins.strided(file, [file.size], "u1")})
"""
BROKEN = {
    "raises": ("import a_library_that_is_absent", "No module named 'a_library_that_is_absent'"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "plain": ("class Format: pass", "a subclass of slabio.plugins.Plugin"),
    "misnamed": (GOOD, "must have the format's name, 'good'"),
    "abstract": (GOOD.replace("inspect", "inspekt"), "abstract"),
    "greedy": (GOOD.replace('(".good",)', '".good"'), "suffixes must be like"),
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Install the good plug-in and all broken ones, as one package."""
    sources = {"good": GOOD} | {name: source for name, (source, _) in BROKEN.items()}
    (info := tmp_path / "site/formats-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: formats\nVersion: 1\n")
    entries = "".join(f"{name} = plugin_{name}:Format\n" for name in sources)
    (info / "entry_points.txt").write_text(f"[slabio.formats]\n{entries}")
    for name, source in sources.items():
        (info.parent / f"plugin_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.chdir(tmp_path)
    registry._installed.cache_clear()
    yield
    registry._installed.cache_clear()


def test_a_broken_plugin_costs_only_its_own_format(installed):
    Path("a.good").write_bytes(bytes([1, 2]))
    slabio.convert("a.good", "a.nc")
    assert slabio.load("a.nc").local.tolist() == [1, 2]
    assert {name for name, usable in slabio.formats().items() if not usable} == set(BROKEN)
    for name, (_, reason) in BROKEN.items():
        with pytest.raises(ImportError, match=f"'{name}' of the package formats .*{reason}"):
            slabio.load("a.good", format=name)
    Path("a.raises").write_bytes(bytes([1, 2]))
    with pytest.raises(ValueError, match=r"cannot tell the format.*'raises' .* cannot be loaded"):
        slabio.load("a.raises")


def test_the_command_works_beside_broken_plugins(installed, capsys):
    Path("a.good").write_bytes(bytes([1, 2]))
    assert main(["convert", "a.good", "a.nc"]) == 0
    assert main(["convert", "*.good", "a.nc", "a.h5"]) != 0
    assert "plug-in" not in capsys.readouterr().err


def test_built_in_formats_never_look_for_plugins(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_installed", lambda: pytest.fail("the packages were searched"))
    for suffix in (".h5", ".nc", ".zarr", ".npy", ".csv", ".pfb"):
        slabio.save(np.ones((2, 3)), tmp_path / f"a{suffix}")
        assert slabio.load(tmp_path / f"a{suffix}").local.sum() == 6
    assert slabio.load(tmp_path / "*.npy", stack="member").shape == (1, 2, 3)


class Everything(plugins.Plugin):
    name, suffixes = "everything", (".all", ".npy")

    def recognises(self, head):
        return True

    def inspect(self, file):
        return plugins.Contents({"size": plugins.in_memory(file.size)})


def test_a_plugin_takes_a_built_in_formats_file_only_by_name_or_by_its_own_suffix(tmp_path):
    plugins.register(Everything)
    slabio.save(np.ones(3), path := tmp_path / "a.npy")
    size = path.stat().st_size
    assert slabio.load(path).shape == (3,)
    assert slabio.load(path, format="everything").local == size
    path = path.rename(tmp_path / "a.unknown")
    assert slabio.load(path).shape == (3,)
    assert slabio.load(path.rename(tmp_path / "a.all")).local == size
    with pytest.raises(ValueError, match="built-in"):
        plugins.register(type("Nc", (Everything,), {"name": "nc"}))


def test_a_signature_test_that_raises_is_passed_over(tmp_path):
    plugins.register(type("Raising", (Everything,), {"recognises": lambda self, head: head[9999]}))
    slabio.save(np.ones(3), tmp_path / "a", format="npy")
    with pytest.warns(UserWarning, match="'everything' is passed over.*IndexError"):
        assert slabio.load(tmp_path / "a").shape == (3,)


@pytest.mark.sweep
def test_the_example_package_once_it_is_installed(tmp_path, mpi):
    mds = pytest.importorskip("MITgcmutils.mds")
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("pyproject.toml", "slabio_mitgcm.py"):
        (source / name).write_bytes((ROOT / "examples/mitgcm" / name).read_bytes())
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*install, site, source], check=True, timeout=200)
    env, values = {"PYTHONPATH": str(site)}, np.arange(24, dtype="f4").reshape(2, 3, 4)
    for step, field in enumerate(values):
        mds.wrmds(str(tmp_path / "Eta"), field, itr=step)
    arguments = ["convert", "Eta.*.meta", "eta.nc", "--concat", "time"]
    mpi(2, "-m", "slabio", *arguments, env=env, cwd=tmp_path)
    np.testing.assert_array_equal(slabio.load(tmp_path / "eta.nc", "Eta").local, values)
    tests = ROOT / "examples/mitgcm/test_mds.py"
    assert "skipped" not in mpi(0, "-m", "pytest", "-q", tests, env=env, cwd=tmp_path).stdout
