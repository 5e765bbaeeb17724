"""The tests that every plug-in should pass, for pytest."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import slabio
from slabio.file_formats.registry import HEAD_BYTES
from slabio.plugins import Plugin, register

_ON_RANKS = """
import pickle, sys
import numpy as np, slabio, slabio.plugins
with open(sys.argv[1], "rb") as file:
    plugin, path, expected = pickle.load(file)
slabio.plugins.register(plugin)
for name, values in expected.items():
    for axis in range(values.ndim):
        array = slabio.load(path, name, split=axis)
        np.testing.assert_array_equal(array.local, values[array.region])
"""


class PluginTests:
    """Subclass this, with a name that starts with ``Test``, and set `plugin` and `sample`.

    The tests load the sample whole, in parts, in a join, on two ranks and through `convert` and
    xarray, and then cut its files short. Those that need MPI or xarray skip without them.
    """

    plugin: type[Plugin]
    """The class under test."""

    def sample(self, folder: Path) -> tuple[Path, Mapping[str, Any]]:
        """Put a small file into the empty `folder`, with whatever must lie beside it.

        Return its path, and by name the values that `slabio.load` should give, with NaN for missing
        floats. Get them from the format's own library or from its writer, not from the plug-in.
        """
        raise NotImplementedError("a subclass of PluginTests must define sample()")

    @pytest.fixture(autouse=True)
    def _prepare(self, tmp_path: Path) -> None:
        register(self.plugin)
        self._folder = tmp_path / "sample"
        self._folder.mkdir()
        self._path, expected = self.sample(self._folder)
        self._expected = {name: np.asarray(values) for name, values in expected.items()}
        assert self._expected, "sample() must name at least one variable"

    def _load(self, name: str, source: Any = None, **options: Any) -> Any:
        return slabio.load(source or self._path, name, comm=slabio.SELF, **options).local

    def test_the_values_and_types(self) -> None:
        for name, values in self._expected.items():
            found = self._load(name)
            assert (found.shape, found.dtype) == (values.shape, values.dtype.newbyteorder("="))
            np.testing.assert_array_equal(found, values)

    def test_other_files_are_not_claimed(self, tmp_path: Path) -> None:
        heads = [
            b"\0",
            b"x,y\n1,2\n",
            bytes(HEAD_BYTES),
            np.random.default_rng(0).bytes(HEAD_BYTES),
        ]
        slabio.save(np.ones(3), tmp_path / "other.npy", comm=slabio.SELF)
        for head in [*heads, (tmp_path / "other.npy").read_bytes()]:
            assert not self.plugin().recognises(head), head[:40]

    def test_selections(self) -> None:
        for name, values in self._expected.items():
            for axis, length in enumerate(values.shape if values.size else ()):
                for key in (length - 1, slice(1, None, 2), slice(None, None, -1), [-1, 0, -1]):
                    select = (*[slice(None)] * axis, key)
                    np.testing.assert_array_equal(self._load(name, select=select), values[select])

    def test_a_join(self) -> None:
        for name, values in self._expected.items():
            found = self._load(name, [self._path] * 2, stack="copy_of_sample")
            np.testing.assert_array_equal(found, np.stack([values] * 2))

    def test_a_copy_to_another_format(self, tmp_path: Path) -> None:
        slabio.convert(self._path, tmp_path / "copy.h5", comm=slabio.SELF)
        for name, values in self._expected.items():
            np.testing.assert_array_equal(self._load(name, tmp_path / "copy.h5"), values)

    def test_xarray(self) -> None:
        xarray = pytest.importorskip("xarray")
        for name, values in self._expected.items():
            group, _, leaf = name.rpartition("/")
            options = {"group": group or None, "decode_times": False, "decode_timedelta": False}
            with xarray.open_dataset(self._path, engine="slabio", **options) as dataset:
                np.testing.assert_array_equal(dataset[leaf].values, values)

    def test_two_ranks(self, tmp_path: Path) -> None:
        cloudpickle = pytest.importorskip("cloudpickle")
        pytest.importorskip("mpi4py")
        launcher = shutil.which("mpiexec", path=Path(sys.executable).parent)
        if (launcher := launcher or shutil.which("mpiexec")) is None:
            pytest.skip("there is no mpiexec")
        job = cloudpickle.dumps((self.plugin, self._path, self._expected))
        (tmp_path / "job").write_bytes(job)
        script = f"import sys; sys.path[:0] = {sys.path!r}{_ON_RANKS}"
        command = [launcher, "-n", "2", sys.executable, "-c", script, str(tmp_path / "job")]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr

    def test_a_file_that_is_cut_short_gives_an_error_or_the_right_values(self) -> None:
        for file in [path for path in self._folder.rglob("*") if path.is_file()]:
            whole = file.read_bytes()
            for size in {len(whole) * eighths // 8 for eighths in range(8)}:
                file.write_bytes(whole[:size])
                for name, values in self._expected.items():
                    try:
                        found = self._load(name, format=self.plugin.name)
                    except (slabio.FormatError, KeyError):  # The cut may take a name with it.
                        continue
                    np.testing.assert_array_equal(found, values, f"{file.name}, {size} bytes")
            file.write_bytes(whole)
