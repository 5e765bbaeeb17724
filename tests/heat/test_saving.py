"""What slabio saves from unbalanced arrays is compared with what Heat saves from whole ones."""

import os

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import zarr

import slabio.heat as sh
from tests.heat.support import TABLE, ht, spread
from tests.support import assert_same, on_root, sample, snapshot

ROW = np.arange(5.0) + 0.5
ALL = slice(None)


def hdf5_contents(path):
    with h5py.File(path) as file:
        return {
            name: (
                (v.dtype, v[()].tolist(), dict(v.attrs), v.fillvalue),
                (bool(v.chunks), v.compression, v.compression_opts, v.shuffle, v.fletcher32),
            )
            for name, v in file.items()
        }


def netcdf_contents(path):
    with netCDF4.Dataset(path) as file:
        dims = {name: (len(dim), dim.isunlimited()) for name, dim in file.dimensions.items()}
        return dims, {
            name: (v.dimensions, v.dtype, v[...].tolist(), v.filters(), vars(v))
            for name, v in file.variables.items()
        }


def zarr_contents(path):
    array = zarr.open_array(path, mode="r")
    # slabio names the axes in any case, so that xarray can open the array.
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    names = [n for n in getattr(array.metadata, "dimension_names", ()) or () if "dim_" not in n]
    described = (array.metadata.zarr_format, array.fill_value or 0, attrs, names)
    return array.dtype, array[...].tolist(), described


def compare(folder, name, contents, calls, split, prepare=lambda path: None):
    """Make the same calls of ``save`` with both libraries, and compare after each."""
    ours, theirs = str(folder / f"ours-{name}"), str(folder / f"theirs-{name}")
    on_root(lambda: (prepare(ours), prepare(theirs)))
    for values, options in calls:
        axis = None if split is None else split % max(np.ndim(values), 1)
        sh.save(spread(values, axis), ours, **options)
        ht.save(ht.array(np.asarray(values)), theirs, **options)
        actual, expected = on_root(lambda: (contents(ours), contents(theirs)))
        assert actual == expected, options


@pytest.fixture(params=[None, 0, -1], ids="split={}".format)
def split(request):
    return request.param


def test_hdf5(folder, split):
    options = [
        {"dtype": ht.int16},
        {"dtype": np.float32, "mode": "r+"},
        {"chunks": True, "fillvalue": 3},
        {"chunks": (2, 3), "compression": "gzip"},
        {"compression": "gzip", "compression_opts": 7, "shuffle": True},
        {"compression": 2, "fletcher32": True},
        {"compression": "lzf"},
        {"maxshape": (None, 5)},
    ]
    calls = [(TABLE, {"dataset": "old"}), (TABLE > 0, {"dataset": "new"})]
    calls += [(TABLE, {"dataset": f"v{n}", "mode": "a", **o}) for n, o in enumerate(options)]
    calls += [(np.int64(3), {"dataset": "scalar", "mode": "a"})]
    compare(folder, "a.h5", hdf5_contents, calls, split)


def cells(values, key, **options):
    return values, {"variable": "v", "mode": "r+", "file_slices": key, **options}


NETCDF = {
    "new variables": [
        (TABLE, {"variable": "v"}),
        (TABLE > 0, {"variable": "flags", "mode": "a", "dimension_names": ["y", "x"]}),
        (ROW, {"variable": "row", "mode": "r+", "dimension_names": "x", "fill_value": -1}),
        (TABLE[:5], {"variable": "square", "mode": "a", "dimension_names": ("x", "x")}),
        (TABLE / 7, {"variable": "z", "mode": "a", "zlib": True, "least_significant_digit": 2}),
        (TABLE, {"variable": "c", "mode": "a", "compression": "zlib", "chunksizes": (2, 2)}),
        (np.float32(2), {"variable": "scalar", "mode": "a"}),
    ],
    "regions": [
        (TABLE.astype("f4"), {"variable": "v"}),
        cells(TABLE / 7, ALL),
        cells(TABLE, slice(None, None, -1)),
        cells(ROW, -1),
        cells(ROW, (slice(1, 6), 2)),
        cells(ROW, (slice(2, 7), slice(0, 1))),
        cells(TABLE[:2], [0, 4]),
        cells(TABLE[:1, :3], [3, slice(None, None, 2)]),
        cells(np.float32(7), (..., 1)),
        cells(TABLE[:2], np.arange(7) > 4),
    ],
    "extra axes of length one": [
        (TABLE, {"variable": "v"}),
        cells(ROW.reshape(1, 5, 1), 2),
        cells(ROW.reshape(5, 1) + 1, 3),
        cells(ROW.reshape(1, 5, 1) + 2, slice(4, 5)),
        cells(TABLE.reshape(1, 7, 1, 5) / 2, ALL),
        cells(np.ones((1, 1, 1)), (0, 0)),
        (ROW[:2], {"variable": "pair", "mode": "a"}),
        cells(np.ones((1, 2, 1), "i1"), ALL, variable="pair"),
    ],
    "into integers": [(TABLE.astype("i2"), {"variable": "v"}), cells(TABLE[::-1].copy(), ALL)],
    "steps": [
        cells(ROW[None], 0, dimension_names=["t", "x"], is_unlimited=True),
        cells(ROW + 1, 1),
        cells(ROW + 2, (4, ALL)),
        cells(TABLE[:2], slice(5, None)),
        cells(TABLE[:2], slice(8, 11, 2)),
        cells(TABLE[:2], [2, 12]),
        cells(ROW + 3, -1),
        cells(TABLE[:2], ALL),
        cells(TABLE.T.copy(), slice(0, 5)),
    ],
    "shared unlimited dimension": [
        (ROW, {"variable": "v", "dimension_names": "t", "is_unlimited": True}),
        (ROW[:2], {"variable": "short", "mode": "a", "dimension_names": "t"}),
        (TABLE, {"variable": "long", "mode": "a", "dimension_names": ["t", "x"]}),
        cells(ROW, slice(6, None)),
        cells(ROW[:2], slice(0, 2), variable="short"),
    ],
    "new with a gap": [cells(ROW, slice(2, 7), is_unlimited=True, zlib=True)],
    "part of fixed dimensions": [
        (TABLE, {"variable": "other", "dimension_names": ["y", "x"]}),
        cells(ROW[None], 3, dimension_names=["y", "x"]),
    ],
}


@pytest.mark.parametrize("case", NETCDF)
def test_netcdf(case, folder, split):
    compare(folder, "a.nc", netcdf_contents, NETCDF[case], split)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT_OFFSET"])
def test_netcdf_into_a_template(format, folder, split):
    def prepare(path):
        with netCDF4.Dataset(path, "w", format=format) as file:
            file.createDimension("t", None)
            file.createDimension("x", 5)
            file.createDimension("unused", 7)
            file.createVariable("packed", "i2", ("t", "x"), fill_value=-1).scale_factor = 0.25

    calls = [
        cells(ROW, 1, variable="packed"),
        cells(TABLE, ALL, dimension_names=["t", "x"]),
        cells(ROW, 2, variable="packed"),
        cells(ROW[:2], slice(1, 3), variable="part", dimension_names="unused"),
    ]
    compare(folder, "a.nc", netcdf_contents, calls, split, prepare)


def test_zarr(folder, split):
    options = [
        {},
        {"zarr_format": 2},
        {"chunks": (2, 3), "fill_value": 3, "attributes": {"units": "m"}},
        {"dimension_names": ("y", "x")},
    ]
    # Floats are compared only with a fill value, since their default is NaN here and 0 in Heat.
    calls = [(TABLE.astype("i8") + n, {"overwrite": True, **o}) for n, o in enumerate(options)]
    calls.append((TABLE, {"overwrite": True, "fill_value": 3}))
    compare(folder, "a.zarr", zarr_contents, calls, split)


def test_chunks_and_codecs_are_those_asked_for(folder):
    array = spread(TABLE, 0)
    sh.save(array, folder / "a.h5", "v", chunks=(2, 3), maxshape=(None, 5))
    sh.save(array, folder / "a.nc", "v", chunksizes=(2, 3))
    sh.save(array, folder / "a.zarr", chunks=(2, 3), zarr_format=2, compressor=numcodecs.GZip(6))
    with h5py.File(folder / "a.h5") as a, h5py.File(folder / "a.nc") as b:
        assert a["v"].chunks == b["v"].chunks == (2, 3)
        assert a["v"].maxshape[0] is None
    stored = zarr.open_array(folder / "a.zarr", mode="r")
    assert (stored.chunks, stored.compressors) == ((2, 3), (numcodecs.GZip(6),))


def test_csv(folder, split):
    def contents(path):
        with open(path, encoding="utf-8") as file:
            return file.read().replace(" ", "")  # Heat pads the cells.

    calls = [
        (TABLE, {"decimals": 3, "header_lines": ["#title", "a;b\n"], "sep": ";"}),
        (TABLE.astype("i4"), {"decimals": 2}),
        (ROW, {"decimals": 1}),
    ]
    compare(folder, "a.csv", contents, calls, split)


def test_csv_keeps_every_bit_and_nothing_of_the_old_file(folder):
    values, path = sample((7, 5)), folder / "a.csv"
    sh.save_csv(spread(np.tile(values, (3, 1)), 0), path)
    sh.save_csv(spread(values, 1), path, iter(["°C"]), encoding="cp1252", truncate=False)
    assert path.read_bytes().startswith(b"\xb0C\n")
    assert_same(np.loadtxt(path, delimiter=",", skiprows=1, encoding="cp1252"), values)


def test_each_rank_may_save_its_own_csv(folder, comm):
    path = folder / f"{comm.rank}.csv"
    sh.save_csv(ht.full((1,), comm.rank, ht.int32), path, comm=ht.MPI_SELF)
    assert path.read_text() == f"{comm.rank}\n"
    if comm.size > 1:
        with pytest.raises(ValueError, match="add up to"):
            sh.save_csv(ht.array(TABLE, split=0), path, comm=ht.MPI_SELF)


def test_arrays_as_heats_operations_leave_them(folder):
    whole = ht.array(TABLE, split=0)
    cases = [(whole[5:], TABLE[5:]), (whole.T, TABLE.T), (whole[:2, 1], TABLE[:2, 1])]
    cases += [(whole[::3, ::2], TABLE[::3, ::2]), (whole[whole > 22], TABLE[TABLE > 22])]
    for array, expected in cases:
        sh.save(array, folder / "a.h5", "v")
        with h5py.File(folder / "a.h5") as file:
            assert_same(file["v"][...], expected)


WRONG = [
    (ValueError, "save", ["a.json"], {}),
    (TypeError, "save", [1, "v"], {}),
    (TypeError, "save_hdf5", ["a.h5", 1], {}),
    (ValueError, "save_hdf5", ["a.h5", "v", "r"], {}),
    (ValueError, "save_hdf5", ["a.h5", "v", "a"], {}),
    (FileNotFoundError, "save_hdf5", ["x.h5", "v", "r+"], {}),
    (TypeError, "save_hdf5", ["a.h5", "v"], {"compresion": "gzip"}),
    (ValueError, "save_hdf5", ["a.h5", "v"], {"compression": "zip"}),
    (TypeError, "save_netcdf", ["a.nc", 1], {}),
    (ValueError, "save_netcdf", ["a.nc", "v", "r"], {}),
    (TypeError, "save_netcdf", ["a.nc", "v"], {"dimension_names": 1}),
    (ValueError, "save_netcdf", ["a.nc", "v"], {"dimension_names": ["y"]}),
    (ValueError, "save_netcdf", ["a.nc", "w", "a"], {"dimension_names": ["x", "y"]}),
    (ValueError, "save_netcdf", ["a.nc", "v", "a"], {"file_slices": slice(2)}),
    (TypeError, "save_netcdf", ["a.nc", "v"], {"zlip": True}),
    (TypeError, "save_csv", ["a.csv"], {"sep": 1}),
    (TypeError, "save_csv", ["a.csv"], {"header_lines": 1}),
    (TypeError, "save_csv", ["a.csv"], {"header_lines": [1]}),
    (TypeError, "save_csv", ["a.csv"], {"decimals": "1"}),
    (RuntimeError, "save_zarr", ["a.zarr"], {}),
    (ValueError, "save_zarr", ["a.h5", True], {}),
]


def contents_of(folder):
    return on_root(lambda: snapshot(folder))


@pytest.mark.parametrize(("kind", "function", "arguments", "options"), WRONG, ids=str)
def test_errors_have_heats_types_and_change_nothing(
    kind, function, arguments, options, folder, comm, monkeypatch
):
    monkeypatch.chdir(folder)
    array = spread(TABLE, 0)
    if os.path.basename(str(arguments[0])) in ("a.h5", "a.nc", "a.csv", "a.zarr"):
        names = {"a.h5": ["v"], "a.nc": ["v", "w", ("y", "x")]}.get(arguments[0], [])
        sh.save(array, arguments[0], *names)
    before = contents_of(folder)
    with pytest.raises(kind):
        getattr(sh, function)(array, *arguments, **options)
    assert contents_of(folder) == before
    if comm.size == 1:  # On more, Heat leaves ranks waiting.
        with pytest.raises(kind):
            getattr(ht, function)(array, *arguments, **options)


@pytest.mark.parametrize(("kind", "path"), [(TypeError, None), (ValueError, "a.npy")])
def test_save_zarr_checks_the_path_before_the_array(kind, path):
    for library in (sh, ht):
        with pytest.raises(kind, match=r"path must be|[Zz]arr"):
            library.save_zarr(None, path)


def test_netcdf_variables_use_the_dimensions_of_parent_groups(folder):
    def prepare():
        with netCDF4.Dataset(folder / "a.nc", "w") as file:
            file.createDimension("t", None)
            file.createDimension("x", 9)
            file.createGroup("g").createDimension("x", 5)

    on_root(prepare)
    sh.save(spread(ROW[None], 1), folder / "a.nc", "g/h/v", "a", ("t", "x"), file_slices=2)

    def contents():
        with netCDF4.Dataset(folder / "a.nc") as file:
            return len(file.dimensions["t"]), file["g/h/v"][...].tolist()

    assert on_root(contents) == (3, [[None] * 5, [None] * 5, ROW.tolist()])


def test_only_heat_arrays_are_taken(folder):
    with pytest.raises(TypeError, match="must be a Heat array, not ndarray"):
        sh.save(TABLE, folder / "a.h5", "v")


def test_a_failure_on_one_rank_undoes_the_growth(folder):
    path = folder / "a.nc"
    sh.save(spread(TABLE.astype("i2"), 0), path, "v", is_unlimited=True)
    before = contents_of(folder)
    with pytest.raises(ValueError, match="out of its range"):
        sh.save(spread([1, 2, 3, 4, 1e6], 0), path, "v", "r+", file_slices=9)
    assert contents_of(folder) == before
