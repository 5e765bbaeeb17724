"""Single PFB files, against ParFlow's own bytes and pftools."""

import struct

import h5py
import netCDF4
import numpy as np
import pytest
from parflow.tools.io import read_pfb

import slabio
from tests.file_formats.pfb.support import GRID, expected, marked, read, sha256
from tests.support import assert_same, sample


def with_dist(path):
    return path.read_bytes(), path.with_name(f"{path.name}.dist").read_bytes()


@pytest.mark.collective
@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("run-2x2x1/LW.out.press.00001.pfb", (2, 2, 1)),
        ("run-2x2x1/LW.out.slope_x.pfb", (2, 2, 1)),
        ("run-1x1x2/LW.out.press.00001.pfb", (1, 1, 2)),
    ],
)
def test_parflows_own_bytes(data, folder, name, topology):
    for split in ("z", "x", ("y", "x")):
        slabio.save(
            slabio.load(data / "parflow" / name, split=split), folder / "a.pfb", topology=topology
        )
        assert with_dist(folder / "a.pfb") == with_dist(data / "parflow" / name)


@pytest.mark.collective
def test_a_2d_field_is_stored_for_each_layer_of_ranks(data, folder):
    """ParFlow's own copies differ, and the last one counts."""
    source = data / "parflow/run-1x1x2/LW.out.slope_x.pfb"
    slabio.save(slabio.load(source, select={"z": 0}), folder / "a.pfb", topology=(1, 1, 2))
    (ours, our_dist), (theirs, their_dist) = with_dist(folder / "a.pfb"), with_dist(source)
    second = int(their_dist.split()[1])
    assert our_dist == their_dist
    assert ours == theirs[:64] + 2 * theirs[second:]


MAIN_JOB = """
import sys, slabio
source, between, target = sys.argv[1:]
pressure = slabio.load(source, split="y")
assert pressure.comm.size == 3 and pressure.local.shape[1] in (10, 11)
slabio.save(pressure, between, "pressure", compression="gzip", chunks=(4, 7, 16))
slabio.save(slabio.load(between, "pressure", split="x"), target, topology=(1, 1, 2))
"""


@pytest.mark.sweep
def test_parflow_output_becomes_input_for_another_topology_on_three_ranks(data, folder, mpi):
    name = "run-2x2x1/LW.out.press.00001.pfb"
    mpi(3, "-c", MAIN_JOB, data / "parflow" / name, folder / "a.h5", folder / "a.pfb")
    with h5py.File(folder / "a.h5") as file:
        assert file["pressure"].compression == "gzip"
        assert sha256(file["pressure"][...]) == expected(data)[name]["sha256"]
    assert sha256(read_pfb(str(folder / "a.pfb"))) == expected(data)[name]["sha256"]
    # The same case, run by ParFlow with this topology.
    assert with_dist(folder / "a.pfb") == with_dist(
        data / "parflow/run-1x1x2/LW.out.press.00001.pfb"
    )


@pytest.mark.parametrize("topology", [(1, 1, 1), (3, 2, 2), (8, 7, 5), (1, 4, 1)])
def test_any_topology_as_pftools_reads_and_cuts_it(folder, topology):
    from parflow.tools.io import write_pfb

    values = sample((5, 7, 8))
    slabio.save(values, folder / "a.pfb", topology=topology, **GRID)
    assert_same(read_pfb(str(folder / "a.pfb")), marked(values))
    p, q, r = topology
    write_pfb(str(folder / "b.pfb"), values, p=p, q=q, r=r)
    (ours, dist), (theirs, _) = with_dist(folder / "a.pfb"), with_dist(folder / "b.pfb")
    starts = [64, *map(int, dist.split()[1:])]
    assert len(starts) == p * q * r and len(ours) == len(theirs)
    for at in starts:
        assert ours[at : at + 36] == theirs[at : at + 24] + bytes(12)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u4", "f2", "f4", ">f8"])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
def test_any_real_type_in_two_or_three_dimensions(folder, dtype, shape):
    values = sample(shape, np.dtype(dtype).newbyteorder("=")).astype(dtype)
    slabio.save(values, folder / "a.pfb", topology=(2, 1, 1))
    assert_same(read_pfb(str(folder / "a.pfb")), marked(values).reshape(-1, 3, 4))


@pytest.mark.parametrize(
    ("dims", "shape"), [(("z", "x"), (3, 1, 4)), (("z", "y_face"), (3, 4, 1)), ("ab", (1, 3, 4))]
)
def test_a_section_keeps_its_axes(folder, dims, shape):
    slabio.save(slabio.distribute(sample((3, 4)), dims=tuple(dims)), folder / "a.pfb")
    assert_same(read(folder / "a.pfb"), marked(sample((3, 4))).reshape(shape))


def test_origin_and_spacing_from_coordinates(folder):
    coords = {"x": [5.0, 15.0, 25.0], "y": [101, 103]}
    slabio.save(
        slabio.distribute(np.ones((2, 3)), dims=["y", "x"], coords=coords), folder / "a.pfb"
    )
    header = struct.unpack_from(">3d3i3d", (folder / "a.pfb").read_bytes())
    assert header == (0, 100, 0, 3, 2, 1, 10, 2, 1)


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        (np.ones(3), {}, ValueError, "2-D or 3-D"),
        (np.ones((2,) * 4), {}, ValueError, "put the number in the name"),
        (np.ones((0, 2)), {}, ValueError, "cells along each axis"),
        (np.ones((2, 2), complex), {}, TypeError, "real numbers"),
        (np.full((2, 2), 2**53 + 1), {}, ValueError, "float64"),
        (np.ones((2, 2)), {"topology": (3, 1, 1)}, ValueError, "more blocks"),
        (np.ones((2, 2)), {"topology": (1, 1)}, ValueError, "three positive integers"),
        (np.ones((2, 2)), {"topology": (1, 1, 10**9)}, ValueError, "three positive integers"),
        (np.ones((2, 2)), {"origin": "123"}, ValueError, "three numbers"),
    ],
)
def test_what_is_refused_leaves_both_files(folder, values, options, error, message):
    slabio.save(sample((4, 4)), path := folder / "a.pfb", topology=(2, 2, 1))
    before = with_dist(path)
    with pytest.raises(error, match=rf"a\.pfb.*{message}"):
        slabio.save(values, path, **options)
    assert with_dist(path) == before


def test_other_orders_of_axes_and_sparse_files_are_refused(folder):
    with pytest.raises(ValueError, match="transpose it"):
        slabio.save(slabio.distribute(np.ones((2, 3)), dims=("x", "y")), folder / "a.pfb")
    with pytest.raises(ValueError, match="read but not written"):
        slabio.save(np.ones((2, 3)), folder / "a.pfsb")


@pytest.mark.collective
@pytest.mark.parametrize(("dtype", "shape"), [("i2", (5, 7)), ("f4", (3, 5, 7))])
def test_narrow_types_and_uneven_topologies_from_any_rank(folder, dtype, shape):
    values, topology = sample(shape, dtype), (3, 4, len(shape) - 1)
    slabio.save(slabio.distribute(values, -1), folder / "a.pfb", topology=topology)
    assert_same(read_pfb(str(folder / "a.pfb")), marked(values).reshape(-1, 5, 7))


@pytest.mark.collective
@pytest.mark.parametrize("faces", [None, "x"])
def test_a_replaced_file_keeps_its_topology(folder, faces):
    values, path = sample((2, 4, 7)), folder / "a.pfb"
    slabio.save(2 * values, model := folder / "b.pfb", topology=(3, 2, 1), faces=faces)
    slabio.save(values, path, topology=(3, 2, 1), faces=faces)
    slabio.save(2 * values, path)
    assert path.read_bytes() == model.read_bytes()
    assert (folder / "a.pfb.dist").read_text() == (folder / "b.pfb.dist").read_text()
    with pytest.raises(ValueError, match=r"it is that of .*a.pfb, so pass topology="):
        slabio.save(np.ones((1, 1)), path)
    slabio.save(np.ones((1, 1)), path, topology=(1, 1, 1))
    assert (folder / "a.pfb.dist").read_text() == "0\n"


def test_a_missing_integer_becomes_an_inactive_cell(folder):
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        dims = file.createDimension("y", 1), file.createDimension("x", 2)
        file.createVariable("n", "i2", dims, fill_value=-7)[:] = np.ma.masked_equal([[3, 0]], 0)
    slabio.convert(folder / "a.nc", folder / "a.pfb")
    slabio.save(slabio.load(folder / "a.nc"), folder / "b.pfb")
    for name in ("a.pfb", "b.pfb"):
        assert read(folder / name).ravel().tolist() == [3, np.finfo("f4").min]


def test_a_selection_by_xarray_moves_the_origin(folder):
    slabio.save(np.ones((2, 4, 6)), folder / "a.pfb", **GRID)
    part = slabio.load(folder / "a.pfb").to_xarray().isel(x=slice(2, None, 2), y=slice(1, None))
    slabio.save(part, folder / "b.pfb")
    header = struct.unpack_from(">3d3i3d", (folder / "b.pfb").read_bytes())
    assert header == (13, 24, 30, 2, 3, 2, 4, 4, 0.5)
