"""The plug-in against MITgcm's own reader and writer, from the package MITgcmutils."""

import numpy as np
import pytest
from MITgcmutils import mds
from slabio_mitgcm import Mds

import slabio
from slabio.plugins.testing import PluginTests

OCEAN = np.arange(2 * 3 * 4 * 6, dtype="f4").reshape(2, 3, 4, 6)


class TestDiagnostics(PluginTests):
    plugin = Mds

    def sample(self, folder):
        mds.wrmds(str(folder / "state"), OCEAN, itr=72, ndims=3, fields=["THETA", "SALT"])
        return folder / "state.0000000072.meta", {"THETA": OCEAN[:1], "SALT": OCEAN[1:]}


def write_tile(folder, step, row, column):
    """Write a quarter of one step as the model does without ``useSingleCpuIO``."""
    stem = folder / f"T.{step:010d}.{column + 1:03d}.{row + 1:03d}"
    tile = OCEAN[step // 10, :, 2 * row : 2 * row + 2, 3 * column : 3 * column + 3]
    tile.astype(">f8").tofile(f"{stem}.data")
    with open(f"{stem}.meta", "w") as meta:
        meta.write(
            f" nDims = [   3 ];\n dimList = [\n 6, {3 * column + 1}, {3 * column + 3},\n"
            f" 4, {2 * row + 1}, {2 * row + 2},\n 3, 1, 3\n ];\n dataprec = [ 'float64' ];\n"
            f" nrecords = [     1 ];\n timeStepNumber = [ {step} ];\n"
            " missingValue = [  5.00000000000000E+00 ];\n /* a title; */\n"
        )


def test_tiles_and_steps_join(tmp_path):
    for step, row, column in np.ndindex(2, 2, 2):
        write_tile(tmp_path, 10 * step, row, column)
    expected = mds.rdmds(str(tmp_path / "T"), [0, 10])
    found = slabio.load(tmp_path, concat=("time", "y", "x"))
    np.testing.assert_array_equal(found.gather(), np.where(expected == 5, np.nan, expected))
    assert found.coords["time"].values.tolist() == [0, 10]


def test_records_without_names_get_a_dimension(tmp_path):
    mds.wrmds(str(tmp_path / "pickup"), OCEAN[0], ndims=2, dataprec="float64")
    found = slabio.load(tmp_path / "pickup.meta")
    assert (found.name, found.dims) == ("pickup", ("record", "y", "x"))
    np.testing.assert_array_equal(found.gather(), mds.rdmds(str(tmp_path / "pickup")))


def test_a_missing_data_file_is_named(tmp_path):
    write_tile(tmp_path, 0, 0, 0)
    (tmp_path / "T.0000000000.001.001.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"001\.data"):
        slabio.load(tmp_path / "T.0000000000.001.001.meta")
