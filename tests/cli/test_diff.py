import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import slabio
from slabio.cli import cells
from slabio.cli.diff import Difference, Tolerance


@pytest.mark.parametrize("suffix", ["h5", "zarr", "npy", "pfb", "csv"])
def test_across_formats(cli, climate, suffix):
    slabio.save(slabio.distribute(climate[4], dims=("y", "x")), "a.nc", "tas")
    slabio.save(climate[4], f"b.{suffix}")
    assert cli(f"diff a.nc b.{suffix}").out == "no difference in 20 cells of 1 variable\n"
    climate[4, 0, 0] += 0.25
    climate[4, 2, 3] += 2
    slabio.save(climate[4], f"b.{suffix}")
    assert cli(f"diff a.nc b.{suffix}", status=1).out == (
        "tas: 2 of 20 cells differ; the worst is at y=2,x=3: 93.0 against 95.0, off by 2\n"
    )
    assert "1 of 20 cells differs" in cli(f"diff b.{suffix} a.nc --atol 1", status=1).out
    assert "beyond the tolerance" in cli(f"diff a.nc b.{suffix} --rtol 0.022").out


def test_variables_are_matched_by_name(cli, climate):
    cli("convert climate.nc b.nc")
    assert "140 cells of 2 variables" in cli("diff climate.nc b.nc").out
    with netCDF4.Dataset("b.nc", "a") as file:
        file["tas"][5, 1, 2] = 7
        file["x"][0] = -1
        file.renameVariable("height", "depth")
    assert sorted(cli("diff climate.nc b.nc", status=1).out.splitlines()) == [
        "depth: only in b.nc",
        "height: only in climate.nc",
        "tas: 1 of 120 cells differs, 1 of them missing on one side only; "
        "the worst is at time=5,y=1,x=2: nan against 7.0",
        "x: 1 of 5 cells differs; the worst is at x=0: 0.0 against -1.0, off by 1",
    ]
    cli("diff climate.nc b.nc -v height -v depth --select x=1:")
    out = cli("diff climate.nc b.nc -v tas --select '::-1,1,[2,3]'", status=1).out
    assert "1 of 12 cells" in out and "time=5,y=1,x=2" in out
    assert "no dimension 'q'" in cli("diff climate.nc b.nc --select q=0", status=2).err


def test_equal_numbers_in_other_units_differ(cli, climate):
    cli("convert climate.nc b.nc")
    with netCDF4.Dataset("b.nc", "a") as file:
        file["x"].units = "km"
    assert cli("diff climate.nc b.nc", status=1).out == "x: the units differ: 'm' and 'km'\n"


def test_swapped_dimensions_differ(cli):
    for dims in ("yx", "xy"):
        xr.Dataset({"v": (tuple(dims), [[1, 2], [3, 4]])}).to_netcdf(f"{dims}.nc")
    slabio.save(np.array([[1, 2], [3, 4]]), "a.pfb")
    cli("diff yx.nc a.pfb")
    for other in ("yx.nc", "a.pfb"):
        assert "v: the order of the dimensions differs" in cli("diff xy.nc", other, status=1).out


def timed(path, times=(6e4, 6e4 + 1), bounds=0.5, dtype="f8", more=False, **attrs):
    attrs = {"units": "days since 1850-01-01", "bounds": "edges", **attrs}
    times = np.array(times, dtype)
    variables = {"v": ("time", [1.0, 2.0]), "edges": (("time", "n"), times[:, None] + [0, bounds])}
    variables |= {"w": variables["v"]} if more else {}
    xr.Dataset(variables, {"time": ("time", times, attrs)}).to_netcdf(path)


@pytest.mark.parametrize("options", ["", "-v v", "-v time"])
@pytest.mark.parametrize("more", [False, True])
@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"calendar": "gregorian"}, "no difference"),
        ({"calendar": "360_day"}, "time: the calendars differ: 'standard' and '360_day'"),
        ({"times": (6e4 + 180, 6e4 + 181)}, "time: 2 of 2 cells differ"),
        ({"bounds": 1}, "edges: 2 of 4 cells differ"),
        ({"times": (6e4 + 1e-9, 6e4 + 1)}, "no difference"),
    ],
)
def test_what_places_the_data_has_no_tolerance_beyond_rounding(cli, change, found, more, options):
    timed("a.nc", more=more)
    timed("b.nc", more=more, **change)
    status = int(found != "no difference")
    assert found in cli(f"diff a.nc b.nc --rtol 0.01 --atol 500 {options}", status=status).out


def test_a_latitude_that_is_no_coordinate_has_no_tolerance_either(cli):
    for name, shift in ("a", 0), ("b", 0.1):
        lat = "n", np.array([50, 51]) + shift, {"units": "degrees_north"}
        xr.Dataset({"v": ("n", [1 + shift, 2]), "lat": lat}).to_netcdf(f"{name}.nc")
    assert cli("diff a.nc b.nc --atol 1", status=1).out.startswith("lat: 2 of 2 cells differ")


def test_the_grids_of_two_pfb_files_and_the_dates_of_two_tables_count(cli, tmp_path):
    for name, shift in ("a", 0), ("b", 1):
        slabio.save(np.ones((2, 2)), f"{name}.pfb", origin=(shift, 0, 0))
        (tmp_path / f"{name}.csv").write_text(f"day,v\n2020-01-0{1 + shift},1\n2020-01-05,2\n")
    assert cli("diff a.pfb b.pfb", status=1).out.startswith("x: 2 of 2 cells differ")
    assert "2020-01-01" in cli("diff a.csv b.csv", status=1).out


def test_missing_integers_are_missing_whatever_marks_them(cli):
    for name, fill, values in ("a", -9, [1, -9]), ("b", -1, [1, -1]), ("c", -1, [1, -9]):
        with netCDF4.Dataset(f"{name}.nc", "w") as file:
            file.createVariable("n", "i2", [file.createDimension("x", 2)], fill_value=fill)[:] = (
                values
            )
    cli("diff a.nc b.nc")
    cli("diff a.nc c.nc --no-decode")
    assert "1 of them missing on one side only" in cli("diff a.nc c.nc --atol 99", status=1).out
    assert "min 1, mean 1, max 1, 1 of 2 cells missing" in cli("info a.nc --stats").out
    assert "no cells along 'x'" in cli("diff a.nc c.nc --select x=5:", status=2).err


def test_a_variable_that_cannot_be_read_is_not_passed_over(cli):
    with h5py.File("a.h5", "w") as file:
        file["v"] = file["lost"] = [1]
        header = h5py.h5o.get_info(file["lost"].id).addr
    with open("a.h5", "r+b") as file:
        file.seek(header)
        file.write(b"\xff" * 8)
    assert "lost" in cli("diff a.h5 a.h5", status=2).err
    cli("diff a.h5 a.h5 -v v")
    assert "unreadable\n  lost: " in cli("info a.h5").out


def test_format_and_options_go_to_the_source_that_needs_them(cli):
    np.save("a.npy", [[1.5, 2]])
    with open("b.table", "w") as file:
        file.write("1,500;2\n")
    assert "pass --format" in cli("diff a.npy b.table", status=2).err
    cli("diff a.npy b.table --format csv --read decimal=,")
    assert "no option 'x'" in cli("diff a.npy a.npy --read x=1", status=2).err


def test_a_series_against_its_conversion(cli):
    for n in range(3):
        slabio.save(np.full((2, 3, 4), n), f"run.out.press.{n:05}.pfb")
    cli("convert 'run.*.pfb' a.nc --stack time")
    assert "72 cells" in cli("diff 'run.*.pfb' a.nc --stack time").out


def test_packed_values_are_compared_unpacked(cli, climate):
    cli("convert climate.nc b.npy -v height")
    cli("diff climate.nc b.npy -v height")
    cli("diff climate.nc b.npy -v height --no-decode", status=1)
    assert "name one of" in cli("diff climate.nc b.npy", status=2).err


@pytest.mark.parametrize(
    ("a", "b", "found"),
    [
        ([2**63 - 1], [2**63 - 2], "off by 1"),
        ([2**53 + 1], [2.0**53], "off by 1"),
        (np.array([0], "u1"), np.array([255], "u1"), "off by 255"),
        ([True], [False], "True against False"),
        ([1j], [2j], "off by 1"),
        ([np.inf], [-np.inf], "inf against -inf"),
        ([0.0, np.nan, np.inf], [-0.0, np.nan, np.inf], "no difference"),
        (["a", "b"], ["a", "c\x1b"], r"'b' against 'c\x1b'"),
        (["é"], ["é".encode()], "no difference"),
        (np.array(["2020", "NaT"], "M8[D]"), np.array(["2020", "NaT"], "M8[s]"), "no difference"),
        (np.array([(1, 2)], "i4,f4"), np.array([(1, 3)], "i4,f4"), "1 of 1 cell differs"),
        (1, 2, "the worst: 1 against 2"),
        ([1, 2], [1, 2, 3], "the shapes differ: (2,) and (3,)"),
        ([1], ["1"], "cannot be compared"),
        ([], [], "no difference in 0 cells"),
    ],
)
def test_kinds_of_values(cli, a, b, found):
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert found in cli("diff a.npy b.npy", status=int("no difference" not in found)).out


rows = arrays("f8", 6, elements=st.sampled_from([0, 1, 1.25, -3, 1e9, np.nan, np.inf, -np.inf]))


@given(rows, rows, st.sampled_from([0, 0.2, 2]), st.sampled_from([0, 0.25, 5]))
def test_tolerances_are_those_of_numpy(a, b, rtol, atol):
    found = Difference.of((slice(0, 6),), a, b, Tolerance(rtol, atol))
    assert found.count == np.count_nonzero(~np.isclose(a, b, rtol, atol, equal_nan=True))


def test_streamed_whatever_the_chunks(cli, monkeypatch):
    a = np.zeros((90, 80))
    b = a.copy()
    b[::7, ::9], b[70, 3], b[20, 77] = 1, -5, 5
    for name, values, chunks in (("a.h5", a, (2, 80)), ("b.h5", b, (90, 2))):
        with h5py.File(name, "w") as file:
            file.create_dataset("v", data=values, chunks=chunks)
    sizes, read = [], cells.read
    monkeypatch.setattr(cells, "TILE_BYTES", 2**11)
    monkeypatch.setattr(cells, "_LARGEST_TILE", 2**12)
    monkeypatch.setattr(cells, "read", lambda *a: sizes.append((t := read(*a)).nbytes) or t)
    out = cli("diff b.h5 a.h5", status=1).out
    assert f"{np.count_nonzero(b)} of 7,200" in out and "dim_0=20,dim_1=77" in out
    assert sum(sizes) == 2 * a.nbytes and max(sizes) <= 2**12


def test_errors_are_not_differences(cli):
    np.save("a.npy", [1])
    assert "b.npy" in cli("diff a.npy b.npy", status=2).err
    assert "tolerance" in cli("diff a.npy a.npy --atol -1", status=2).err
    assert "tolerance" in cli("diff a.npy a.npy --rtol nan", status=2).err
