"""Files come from the formats' own libraries, and Heat's loaders say what to expect."""

import os
import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import zarr

import slabio.heat as sh
from tests.heat.support import TABLE, assert_holds, ht
from tests.support import assert_same, from_all, on_root

NUMBERS = (1, 2, 10)


def write_files(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(v=TABLE, flags=TABLE > 0, waves=TABLE * 1j, scalar=2.5, text=[b"a"])
        file.update(half=TABLE.astype("f2"), big=[1, 2, 2**40], gap=[1, 2, np.nan])
        file.update(swapped=TABLE.astype(">f4"), unsigned=np.uint16([1, 65535]))
        file.create_dataset("g/packed", data=np.int16([1, 2, 3]), compression="gzip")
        file["g/packed"].attrs["scale_factor"] = 0.5
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        file.createDimension("y", 7)
        file.createDimension("x", 5)
        file.createVariable("v", "f8", ("y", "x"))[:] = TABLE / 3
        file.createVariable("id", "i8", ("x",))[:] = [1, 2, 3, 4, 2**24 + 1]
        file.createVariable("even", "i8", ("x",))[:] = 2**30
        for name, kind in (("masked", "f4"), ("counts", "i4"), ("packed", "i2")):
            variable = file.createVariable(name, kind, ("x",), fill_value=-99, zlib=True)
            if name == "packed":
                variable.scale_factor, variable.add_offset = 0.5, 100.0
            variable[:3] = [101, 102, 103]
    np.savetxt(folder / "a.csv", TABLE / 3, delimiter=",")
    np.savetxt(folder / "headed.csv", TABLE, "%g", ";", header="title\na;b;c;d;e", comments="")
    np.savetxt(folder / "colons.csv", TABLE[:2], "%g", "::", header="title")
    np.savetxt(folder / "column.csv", TABLE[:, 0])
    zarr.create_array(folder / "a.zarr", data=TABLE, chunks=(2, 3), attributes={"add_offset": 1})
    group = zarr.open_group(folder / "g.zarr")
    for name in ("npy", "csv", "h5", "one", "none"):
        (folder / name).mkdir()
    for n in NUMBERS:
        group.create_array(f"r{n}/v", data=TABLE + n)
        np.save(folder / f"npy/f{n}.npy", TABLE + n)
        pd.DataFrame(TABLE + n, columns=list(f"abcd{n % 10}")).to_csv(
            folder / f"csv/f{n}.csv", index=False
        )
        with h5py.File(folder / f"h5/f{n}.{'h5' if n > 1 else 'hdf5'}", "w") as file:
            file["v"] = (TABLE[:n] + n).astype("f8" if n == 2 else "f4")
            file["v"].attrs["units"] = f"{n} m"
    (folder / "npy/notes.txt").write_text("not an array")
    np.save(folder / "one/f.npy", np.arange(8).reshape(4, 2))
    (folder / "one/f.csv").write_text("site,wet,level\nnorth,True,4\nsouth,False,6\n")
    with h5py.File(folder / "one/f.h5", "w") as file:
        file["v"] = [4, 6]
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return on_root(lambda: write_files(tmp_path_factory.mktemp("heat")))


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


ALIKE = [
    ("load", "a.h5", {"dataset": "v"}),
    ("load", "a.nc", {"variable": "v"}),
    ("load", "a.csv", {}),
    ("load", "a.zarr", {}),
    *[("load_hdf5", "a.h5", {"dataset": n}) for n in ("flags", "waves", "half", "/g/packed")],
    *[
        ("load_hdf5", "a.h5", {"dataset": "v", "dtype": dtype})
        for dtype in (ht.int8, ht.bool, ht.float16, ht.complex64, float, int, np.float32)
    ],
    ("load_hdf5", "a.h5", {"dataset": "v", "slices": [slice(-3, None)]}),
    ("load_hdf5", "a.h5", {"dataset": "v", "slices": (None, slice(1, 3), slice(1))}),
    *[("load_netcdf", "a.nc", {"variable": n}) for n in ("masked", "counts", "packed", "even")],
    ("load_netcdf", "a.nc", {"variable": "v", "dtype": ht.int64}),
    ("load_netcdf", "a.nc", {"variable": "id", "dtype": ht.float32}),
    ("load_csv", "headed.csv", {"header_lines": 2, "sep": ";", "dtype": ht.int32}),
    ("load_csv", "column.csv", {}),
    ("load_zarr", "a.zarr", {"slices": slice(2, 6), "mode": "r"}),
    ("load_zarr", "a.zarr", {"slices": [None, slice(1, 4)]}),
    ("load_zarr", "g.zarr", {"variable": "r2/v"}),
    ("load_zarr", "g.zarr", {"variable": "r*/v"}),
    ("load_zarr", "g.zarr", {"variable": "r*/v", "dtype": ht.int16, "unheard_of": 1}),
]


@pytest.mark.parametrize(("function", "path", "options"), ALIKE, ids=str)
def test_the_result_is_heats(function, path, options):
    def theirs(split):
        return getattr(ht, function)(path, split=split, **options).numpy()

    joins = "*" in options.get("variable", "")
    whole = theirs(0 if joins else None)
    for split in (None, *range(whole.ndim)):
        result = getattr(sh, function)(path, split=split, **options)
        assert_holds(result, theirs(split) if split and joins else whole, split)


@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize(
    ("function", "path", "dtype", "options", "part"),
    [
        ("load_npy_from_path", "npy", "f8", {}, ...),
        ("load_npy_from_path", "npy", "i4", {}, ...),
        ("load_csv_from_folder", "csv", "f4", {}, ...),
        ("load_csv_from_folder", "csv", "i4", {"func": lambda t: t[["b", "a"]]}, (..., [1, 0])),
    ],
)
def test_folders_give_heats_values_in_natural_order(function, path, dtype, options, part, split):
    parts = [(TABLE + n)[part].astype(dtype) for n in NUMBERS]
    expected = np.concatenate(parts, split)
    assert_holds(getattr(sh, function)(path, dtype, split, **options), expected, split)
    assert_holds(getattr(sh, function)(path, dtype, None, **options), np.concatenate(parts), None)
    # Heat takes the files as the file system lists them.
    theirs = getattr(ht, function)(path, dtype, split, **options).numpy()
    assert_same(np.sort(theirs, split), np.sort(expected, split))


def test_files_of_a_folder_are_promoted_and_sorted_as_in_heat():
    for options in ({}, {"dtype": ht.int16}, {"sorting_func": lambda paths: paths[::-1]}):
        with warnings.catch_warnings(action="ignore"):
            expected = ht.load_multiple_hdf5("h5", "v", **options).numpy()
        assert_holds(sh.load_multiple_hdf5("h5", "v", **options), expected, 0)


@pytest.mark.parametrize("split", [None, 0, 1])
def test_a_separator_of_several_characters(split):
    expected = ht.load_csv("colons.csv", 1, "::").numpy()  # Heat can do this only unsplit.
    assert_holds(sh.load_csv("colons.csv", 1, "::", split=split), expected, split)


def test_a_scalar_is_not_split():
    assert_holds(sh.load("a.h5", "scalar", split=0), np.array(2.5), None)


def test_slices_may_have_steps():
    slices = (slice(None, None, -2), slice(1, None, 3))
    assert_holds(sh.load("a.h5", "v", slices=slices, split=-1), TABLE[slices], 1)
    assert_holds(sh.load("a.zarr", slices=slices), TABLE[slices], 0)
    cast = sh.load("a.zarr", slices=slices, dtype=ht.int32, unheard_of=1)
    assert_holds(cast, TABLE[slices].astype("i4"), 0)
    joined = np.concatenate([TABLE + n for n in (1, 10, 2)])
    assert_holds(sh.load("g.zarr", "r*/v", slices=slices), joined[slices], 0)


def test_ranks_may_outnumber_files():
    assert_holds(sh.load_npy_from_path("one"), np.arange(8, dtype="i4").reshape(4, 2), 0)
    assert_holds(sh.load_multiple_hdf5("one", "v"), np.array([4, 6]), 0)
    result = sh.load_csv_from_folder("one", func=lambda table: table[["wet", "level"]])
    assert_holds(result, np.int32([[1, 4], [0, 6]]), 0)


def test_types_that_heat_cannot_read():
    assert_holds(sh.load("a.h5", "swapped", split=0), TABLE.astype("f4"), 0)
    assert_holds(sh.load("a.h5", "unsigned", split=0), np.int32([1, 65535]), 0)
    assert_holds(sh.load("a.nc", "v", dtype=None), TABLE / 3, None)


def test_func_gets_each_file_once_as_a_dataframe():
    seen = []

    def first_column(table):
        seen.append((type(table), table.columns[-1]))
        return table["a"]

    result = sh.load_csv_from_folder("csv", ht.float64, func=first_column)
    assert_holds(result, np.concatenate([TABLE[:, 0] + n for n in NUMBERS]), 0)
    assert [call for calls in from_all(seen) for call in calls] == [
        (pd.DataFrame, n) for n in "120"
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "loss"),
    [
        ("load_npy_from_path", ["npy"], "int32, turns -8.75 into -8;"),
        ("load_csv_from_folder", ["csv"], "int32, turns -8.75 into -8;"),
        ("load_netcdf", ["a.nc", "id"], "float32, turns 16777217 into 16777216;"),
    ],
)
def test_a_lossy_default_warns_on_every_rank(function, arguments, loss):
    with pytest.warns(UserWarning, match=loss) as caught:
        getattr(sh, function)(*arguments, split=0)
    assert [warning.filename for warning in caught] == [__file__]


def test_lossy_defaults_of_text(folder):
    on_root(lambda: (folder / "t.csv").write_text("a,b\nnan,1\n0.1,1700000001\n"))
    with pytest.warns(UserWarning, match="1700000001.0 into 1700000000"):
        sh.load_csv(folder / "t.csv", 1, split=0)
    with pytest.warns(UserWarning, match="0.1 into 0"):
        sh.load_csv_from_folder(folder, func=lambda table: table.dropna())


@pytest.mark.parametrize(("name", "cause"), [("big", "out of its range"), ("gap", "not a number")])
def test_a_cast_never_makes_nonsense(name, cause):
    with pytest.raises(ValueError, match=rf"a\.h5.*{cause}"):
        sh.load("a.h5", name, dtype=ht.int32, split=0)


WRONG = [
    (TypeError, "load", [3], {}),
    (ValueError, "load", ["a.json"], {}),
    (TypeError, "load_hdf5", [3, "v"], {}),
    (TypeError, "load_hdf5", ["a.h5", 3], {}),
    (TypeError, "load_hdf5", ["a.h5", "v"], {"split": 1.0}),
    (ValueError, "load_hdf5", ["a.h5", "v"], {"split": 2}),
    (TypeError, "load_hdf5", ["a.h5", "v"], {"dtype": "x"}),
    (ValueError, "load_hdf5", ["a.h5", "v"], {"device": "x"}),
    (TypeError, "load_hdf5", ["a.h5", "v"], {"comm": "x"}),
    (TypeError, "load_hdf5", ["a.h5", "text"], {}),
    (KeyError, "load_hdf5", ["a.h5", "x"], {}),
    (FileNotFoundError, "load_hdf5", ["x.h5", "v"], {}),
    (OSError, "load_hdf5", ["a.csv", "v"], {}),
    (TypeError, "load_netcdf", ["a.nc", 3], {}),
    (IndexError, "load_netcdf", ["a.nc", "z"], {}),
    (FileNotFoundError, "load_netcdf", ["x.nc", "v"], {}),
    (OSError, "load_netcdf", ["a.csv", "v"], {}),
    (TypeError, "load_csv", ["a.csv"], {"sep": 1}),
    (TypeError, "load_csv", ["a.csv"], {"header_lines": "1"}),
    (ValueError, "load_csv", ["a.csv"], {"split": -1}),
    (ValueError, "load_csv", ["headed.csv"], {"sep": ";"}),
    (ValueError, "load_csv", ["colons.csv"], {"sep": "::"}),
    (FileNotFoundError, "load_csv", ["x.csv"], {}),
    (ValueError, "load_npy_from_path", ["none"], {}),
    (FileNotFoundError, "load_npy_from_path", ["x"], {}),
    (TypeError, "load_npy_from_path", ["npy"], {"split": "x"}),
    (ValueError, "load_csv_from_folder", ["none"], {}),
    (TypeError, "load_csv_from_folder", ["csv"], {"func": 1}),
    (KeyError, "load_csv_from_folder", ["csv"], {"func": lambda table: table["1"]}),
    (ValueError, "load_multiple_hdf5", ["none", "v"], {}),
    (ValueError, "load_multiple_hdf5", ["a.h5", "v"], {}),
    (TypeError, "load_multiple_hdf5", ["h5", "v"], {"sorting_func": 1}),
    (KeyError, "load_multiple_hdf5", ["h5", "x"], {}),
    (ValueError, "load_zarr", ["a.h5"], {}),
    (TypeError, "load_zarr", ["a.zarr"], {"slices": [1]}),
    (TypeError, "load_zarr", [None], {}),
    (TypeError, "load_zarr", [""], {"slices": 0}),
    (ValueError, "load_zarr", ["", ""], {"split": ""}),
    (ValueError, "load_zarr", ["a.h5", 1], {}),
    (ValueError, "load_zarr", ["a.zarr"], {"slices": [None] * 3}),
    (zarr.errors.ArrayNotFoundError, "load_zarr", ["x.zarr"], {}),
    (zarr.errors.ArrayNotFoundError, "load_zarr", ["g.zarr", "r1/x"], {}),
    (zarr.errors.NodeTypeValidationError, "load_zarr", ["g.zarr"], {}),
    (FileNotFoundError, "load_zarr", ["g.zarr", "x*/v"], {}),
]


@pytest.mark.parametrize(("kind", "function", "arguments", "options"), WRONG, ids=str)
def test_errors_have_heats_types(kind, function, arguments, options, comm):
    before = on_root(lambda: sorted(os.listdir()))
    with pytest.raises(kind):
        getattr(sh, function)(*arguments, **options)
    assert on_root(lambda: sorted(os.listdir())) == before
    if comm.size == 1:  # On more, Heat leaves ranks waiting.
        with pytest.raises(kind):
            getattr(ht, function)(*arguments, **options)


def test_one_ranks_mistake_is_raised_on_all(comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    odd = comm.rank == 1
    with pytest.raises(TypeError, match="rank 1"):
        sh.load_hdf5("a.h5", 3 if odd else "v")
    with pytest.raises(ValueError, match="disagree on dataset"):
        sh.load_hdf5("a.h5", "half" if odd else "v")
    with pytest.raises(ValueError, match="disagree on slices"):
        sh.load_hdf5("a.h5", "v", slices=[slice(comm.rank)])
    with pytest.raises(ValueError, match="do not join"):
        sh.load_csv_from_folder("csv", func=lambda table: table.iloc[:, : 1 + odd])
