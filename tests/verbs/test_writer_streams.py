"""A writer's static variables, second rates, late variables, ragged steps and numbered files."""

import os

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.saving.session import Session
from tests.support import assert_same, on_root
from tests.verbs.steps import MAIN, RUN, TARGETS, assert_steps, field, step, theirs, write

pytestmark = pytest.mark.collective
UNLIMITED = ["netcdf", "netcdf-gzip", "hdf5", "hdf5-lzf", "zarr"]
COUNTS = [5, 0, 23, 1, 2, 40, 0, 0, 9, 8, 16, 3]
DEPTH = RUN[0] + 100


@pytest.fixture(autouse=True)
def short_tails(monkeypatch):
    """Few particles then take all the ways that many would."""
    monkeypatch.setattr("slabio.engine.collective.stepper._TAIL_BYTES", 64)


def target(folder, kind, name="a"):
    file, options = TARGETS[kind]
    return folder / file.replace("a", name, 1), options


def cells(numbers):
    return np.concatenate([100 * n + np.arange(COUNTS[n]) for n in numbers])


def particles(number):
    """The ranks' shares are uneven, and change from step to step."""
    world, ids = slabio.world(), cells([number])
    cuts = np.sort(np.random.default_rng(number).integers(0, len(ids) + 1, world.size - 1))
    own = np.split(ids, cuts)[world.rank]
    return {
        "id": slabio.from_local(own, dims=("particle",)),
        "place": slabio.from_local(np.outer(own, [0.5, 2]), dims=("particle", "axis")),
    }


def assert_particles(path, numbers):
    assert_same(theirs(path, "particle_count"), np.array([COUNTS[n] for n in numbers]))
    assert_same(theirs(path, "id"), cells(numbers))
    assert_same(theirs(path, "place"), np.outer(cells(numbers), [0.5, 2]))


def names(folder):
    return on_root(lambda: sorted(n for n in os.listdir(folder) if n[0] != "."))


@pytest.mark.parametrize("kind", MAIN)
def test_static_variables_are_written_once_and_compared_on_a_restart(folder, kind):
    path, options = target(folder, kind)
    depth = field(DEPTH.copy())
    with slabio.Writer(path, static={"depth": depth, "g": 9.8}, **options) as out:
        depth.local[...] = 0
        write(out, range(3))
    other = DEPTH.copy()
    other[-1, -1] += 1
    with slabio.Writer(path, mode="a", static={"depth": field(other)}, rewind=0) as out:
        with pytest.raises(ValueError, match="'depth' differs"):
            write(out, [1])
        with pytest.raises(RuntimeError), out:
            raise RuntimeError
    assert_steps(path, range(3))
    with slabio.Writer(path, mode="a", static={"depth": field(DEPTH, "x"), "f": 1e-4}) as out:
        write(out, range(3, 6))
    assert_steps(path, range(6))
    assert_same(theirs(path, "depth"), DEPTH)
    assert (theirs(path, "g"), theirs(path, "f")) == (9.8, 1e-4)


def two_rates(out, numbers):
    for number in numbers:
        write(out, [number])
        if number % 3 == 2:
            out.write({"mean": field(2 * RUN[number])}, at=number // 3, along="day")


@pytest.mark.parametrize("how", [{}, {"flush_every": 2}, {"background": True}])
@pytest.mark.parametrize("kind", [*UNLIMITED, "zarr-shards"])
def test_a_second_dimension_has_its_own_rate_and_rewind(folder, kind, how):
    path, options = target(folder, kind)
    with slabio.Writer(path, variables={"mean": {"dtype": "f8"}}, **options, **how) as out:
        two_rates(out, range(12))
        assert out.steps == 12
    assert_same(theirs(path, "mean"), 2.0 * RUN[2::3].astype("f8"))
    with slabio.Writer(path, mode="a", rewind={"time": 2, "day": 0}, **how) as out:
        two_rates(out, range(5, 10))
    assert_steps(path, range(10))
    assert_same(theirs(path, "mean"), 2.0 * RUN[2:9:3].astype("f8"))
    assert_same(theirs(path, "day"), np.arange(3.0))


def test_both_rates_are_in_one_commit_and_planned_once(folder, monkeypatch):
    path, plans = folder / "a.nc", []
    begin = Session.begin
    monkeypatch.setattr(
        "slabio.saving.session.Session.begin", lambda *a, **k: plans.append(0) or begin(*a, **k)
    )
    with slabio.Writer(path, flush_every=1000, ragged="particle") as out:
        for number in range(12):
            write(out, [number])
            out.write(particles(number), along="day")
        assert len(theirs(path, "time")) == len(theirs(path, "particle_count")) == 1
        out.flush()
        assert_steps(path, range(12))
        assert_particles(path, range(12))
    assert len(plans) == 2


def test_what_cannot_be_a_second_rate_is_refused_and_loses_nothing(folder):
    with slabio.Writer(folder / "a.nc", netcdf_format="cdf2") as out:
        write(out, range(2))
        with pytest.raises(ValueError, match="unlimited"):
            out.write({"mean": 1.0}, along="day")
        with pytest.raises(ValueError, match="cannot grow along 'day'"):
            out.write(step(2), along="day")
        with pytest.raises(TypeError, match="along takes"):
            out.write(step(2), along=0)
        write(out, range(2, 4))
    assert_steps(folder / "a.nc", range(4))


def test_a_rewind_may_name_a_rate_that_has_not_begun_but_not_a_misspelt_one(folder, recwarn):
    with slabio.Writer(path := folder / "a.nc") as out:
        two_rates(out, [0])
    with slabio.Writer(path, mode="a", rewind={"time": 0, "day": 0}) as out:
        two_rates(out, [1])
    assert not [warning for warning in recwarn if "an option names" in str(warning.message)]
    out = slabio.Writer(path, mode="a", rewind={"time": 1, "dya": 0})
    two_rates(out, [2])
    with pytest.warns(UserWarning, match="names 'dya'"):
        out.close()


def test_options_that_no_step_has_used_are_reported(folder):
    out = slabio.Writer(folder / "a.nc", variables={"hh": {"keepbits": 3}})
    write(out, range(2))
    with pytest.warns(UserWarning, match="names 'hh'"):
        out.close()


@pytest.mark.parametrize("kind", TARGETS)
def test_a_variable_that_is_new_in_a_restart_is_missing_before(folder, kind):
    path, options = target(folder, kind)
    with slabio.Writer(path, **options) as out:
        write(out, range(6))
    with slabio.Writer(path, mode="a", rewind=2, **options) as out:
        for n in range(5, 9):
            new = {"w": field(RUN[n] * 1.0), "k": field(np.full((6, 10), n, "i2"))}
            out.write({**step(n), **new}, at=n / 2)
    assert_steps(path, range(9))
    w, k = (slabio.load(path, name).gather() for name in "wk")
    assert np.isnan(w[:5]).all() and k.mask[:5].all() and not k.mask[5:].any()
    assert (w[5:] == RUN[5:9]).all() and (np.arange(5, 9) == k[5:].T).all()
    assert (theirs(path, "k")[:5] == -32767).all()


@pytest.mark.parametrize("kind", MAIN)
def test_data_that_equals_a_marker_which_slabio_chose_is_refused(folder, kind):
    path, options = target(folder, kind)[0], TARGETS[kind][1] if kind == "classic" else {}
    masked, marker = np.ma.masked_equal(np.array([1, 2], "i2"), 2), np.array([1, -32767], "i2")
    with slabio.Writer(path, **options) as out:
        out.write({"k": masked})
        with pytest.raises(ValueError, match="read back as missing"):
            out.write({"k": marker})
        out.write({"k": masked})
    with pytest.raises(ValueError, match="read back as missing"):
        slabio.save({"k": marker}, path, append="time")
    slabio.save({"k": marker}, path, append="time", fill_value=-32767)
    assert slabio.load(path, "k").gather().tolist() == [[1, None]] * 3


@pytest.mark.parametrize("how", [{}, {"flush_every": 3}, {"background": True}])
@pytest.mark.parametrize("chunks", [{}, {"particle": 4}])
@pytest.mark.parametrize("kind", UNLIMITED)
def test_ragged_steps_follow_one_another_through_a_restart(folder, kind, chunks, how):
    path, options = target(folder, kind)
    options = {**options, **how, "ragged": "particle", "chunks": chunks or None}
    for numbers, more in ((range(1, 9), {}), (range(4, 12), {"mode": "a", "rewind": 1.5})):
        with slabio.Writer(path, **options, **more) as out:
            for number in numbers:
                out.write({**step(number), **particles(number)}, at=number / 2)
        assert out.steps == numbers[-1]
        assert_steps(path, range(1, numbers.stop))
        assert_particles(path, range(1, numbers.stop))


def test_ragged_steps_that_do_not_fit_are_refused(folder):
    with slabio.Writer(folder / "a.nc", ragged="particle") as out:
        out.write(particles(0))
        with pytest.raises(ValueError, match="cells along 'particle'"):
            out.write({**particles(2), "id": particles(3)["id"]})
        with pytest.raises(ValueError, match="the first step had"):
            out.write({"id": particles(3)["id"]})
        with pytest.raises(ValueError, match="no names for its own"):
            out.write({"id": np.arange(3)})
        out.write(particles(2))
    assert_particles(folder / "a.nc", [0, 2])


@pytest.mark.parametrize("kind", ["netcdf", "zarr"])
def test_a_restart_adds_ragged_variables(folder, kind):
    path, _ = target(folder, kind)
    with slabio.Writer(path) as out:
        write(out, [0])
    with slabio.Writer(path, mode="a", ragged="particle") as out:
        out.write({**step(2), "id": particles(2)["id"]}, at=1)
    with slabio.Writer(path, mode="a", ragged="particle") as out:
        for number in (3, 4):
            out.write({**step(number), **particles(number)}, at=number / 2)
    assert theirs(path, "particle_count").tolist() == [0, 23, 1, 2]
    assert_same(theirs(path, "id"), cells([2, 3, 4]))
    expected = np.append(np.full(23, np.nan), 2.0 * cells([3, 4]))
    assert_same(slabio.load(path, "place").gather()[:, 1], expected)


@pytest.mark.parametrize("kind", MAIN)
def test_appends_of_varying_length_that_are_split_along_their_dimension(folder, kind):
    path, options = target(folder, kind)
    options = options if kind == "classic" else {"chunks": {"particle": 7}}
    with slabio.Writer(path, "particle", flush_every=4, **options) as out:
        for number in range(12):
            out.write(particles(number))
    assert out.steps == sum(COUNTS)
    assert_same(theirs(path, "id"), cells(range(12)))


@pytest.mark.parametrize("how", [{}, {"background": True}])
@pytest.mark.parametrize("kind", MAIN)
def test_numbered_files_are_continued_rewound_and_replaced(folder, kind, how):
    path, options = target(folder, kind, "his.%02d")
    options = {**options, **how, "steps_per_file": 3, "static": {"depth": field(DEPTH)}}

    def assert_files(steps):
        files = [path.with_name(path.name % number) for number in range(-(-steps // 3))]
        assert names(folder) == [file.name for file in files]
        for number, file in enumerate(files):
            assert_steps(file, range(3 * number, min(3 * number + 3, steps)))
            assert_same(theirs(file, "depth"), DEPTH)

    with slabio.Writer(path, **options) as out:
        write(out, range(7))
    assert_files(7)
    with pytest.raises(FileExistsError), slabio.Writer(path, **options) as out:
        write(out, [0])
    for rewind, kept, stop in ((None, 7, 12), (2, 5, 9), (1, 3, 4), (-1, 0, 8)):
        with slabio.Writer(path, mode="a", rewind=rewind, **options) as out:
            assert out.steps == kept
            write(out, range(kept, stop))
            assert out.steps == stop
        assert_files(stop)
    with slabio.Writer(path, mode="w", flush_every=100, **options) as out:
        write(out, range(2))
        assert_files(8)
    assert_files(2)


def test_a_new_numbered_file_is_checked_against_those_before(folder):
    path, options = folder / "%d.nc", {"steps_per_file": 2, "mode": "a"}
    with slabio.Writer(path, static={"depth": field(DEPTH)}, **options) as out:
        for hour in range(4):
            out.write({"a": 1.0}, at=hour or (0, {"units": "hours since 2000-01-01"}))
    with slabio.Writer(path, static={"depth": field(-DEPTH)}, **options) as out:
        with pytest.raises(ValueError, match="in an earlier file"):
            out.write({"a": 1.0}, at=1)
        with pytest.raises(ValueError, match="'depth' differs"):
            out.write({"a": 1.0}, at=4)
    assert names(folder) == ["0.nc", "1.nc"]
    assert slabio.open(folder / "1.nc")["time"].attrs["units"] == "hours since 2000-01-01"


def test_numbered_files_pass_over_the_steps_that_they_have(folder):
    options = {"steps_per_file": 3, "mode": "a", "duplicates": "first"}
    for numbers in (range(7), [1, 5, 6, 7, 0, 8, 3, 9]):
        with slabio.Writer(folder / "%d.nc", **options) as out:
            write(out, numbers)
    with slabio.Writer(folder / "%d.nc", **options) as out:
        many = {"h": field(RUN), "u": field(-RUN)}
        many["mass"] = slabio.distribute(np.arange(12) * 1.5, None, dims=("time",))
        out.write(many, at=np.arange(12) / 2)
    for number in range(4):
        assert_steps(folder / f"{number}.nc", range(3 * number, 3 * number + 3))


def test_a_percent_sign_before_a_word_is_text(folder):
    with slabio.Writer(folder / "50%done.nc") as out:
        write(out, range(2))
    assert names(folder) == ["50%done.nc"]


@pytest.mark.parametrize("split", ["time", "y"])
def test_many_steps_of_one_write_fill_several_files(folder, split):
    with slabio.Writer(folder / "%d.zarr", steps_per_file=5) as out:
        for some in (slice(0, 2), slice(2, 12)):
            out.write({"h": field(RUN[some], split)}, at=np.arange(12)[some])
    assert_same(theirs(folder / "1.zarr", "h"), RUN[5:10])
    assert_same(slabio.load(folder / "*.zarr", "h", concat="time").gather(), RUN)


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_a_format_without_steps_gets_a_file_for_each(folder, suffix):
    path = folder / f"%d.{suffix}"
    for numbers, options in (
        (range(5), {}),
        (range(2, 4), {"mode": "a", "rewind": 1}),
        (range(3), {"mode": "a", "rewind": -1}),
        (range(3, 4), {"mode": "a"}),
        (range(2), {"mode": "w"}),
    ):
        with slabio.Writer(path, **options) as out:
            for number in numbers:
                out.write(field(RUN[number]), at=number / 2)
        assert names(folder) == [f"{n}.{suffix}" for n in range(numbers.stop)]
        assert out.steps == numbers.stop
        last = folder / f"{numbers[-1]}.{suffix}"
        assert (slabio.load(last, dtype=RUN.dtype).gather() == RUN[numbers[-1]]).all()


@pytest.mark.parametrize(("duplicates", "kept"), [("first", [0, 1, 4]), ("last", [0, 3, 4])])
def test_duplicates_go_by_any_coordinate_from_the_first_call_on(folder, duplicates, kept):
    path, options = folder / "a.nc", {"append": "member", "duplicates": duplicates}
    data = xr.DataArray(np.arange(5.0), coords={"member": list("abbbc")}, name="v")
    for some in (slice(0, 3), slice(3, 5)):
        slabio.save(data[some], path, **options)
    assert theirs(path, "v").tolist() == kept
    with pytest.raises(ValueError, match="needs a coordinate along 'member'"):
        slabio.save(data.drop_vars("member"), folder / "b.nc", **options)


def test_a_time_that_differs_in_its_last_bit_is_a_duplicate(folder):
    with slabio.Writer(path := folder / "a.nc") as out:
        for time in (2.0, 7 / 3):
            out.write({"a": 1.0}, at=time)
        with pytest.raises(ValueError, match="already"):
            out.write({"a": 2.0}, at=np.nextafter(7 / 3, 3))
    with slabio.Writer(path, mode="a", duplicates="last") as out:
        out.write({"a": 3.0}, at=np.nextafter(7 / 3, 0))
    assert theirs(path, "a").tolist() == [1, 3]


def test_a_region_goes_by_coordinates_as_the_file_has_rounded_them(folder):
    data = xr.Dataset({"a": ("x", [1.0, 2.0]), "crs": 3.0}, coords={"x": [0.1, 0.2]})
    slabio.save(data, path := folder / "a.nc", variables={"x": {"dtype": "f4"}})
    slabio.save(-data.isel(x=[1]), path, region="auto")
    assert theirs(path, "a").tolist() == [1, -2]


def test_a_later_step_is_checked_against_the_valid_range(folder):
    attrs = {"valid_range": np.array([0.0, 1.0])}
    slabio.save(slabio.distribute(np.zeros(6), attrs=attrs), folder / "in.nc", "a")
    array = slabio.load(folder / "in.nc", "a")
    with slabio.Writer(folder / "a.nc") as out:
        for _ in range(3):
            out.write({"a": array})
        array.local[...] = 2
        with pytest.raises(ValueError, match="valid range"):
            out.write({"a": array})


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_long_appends_get_long_chunks(folder, name):
    with slabio.Writer(folder / name, "particle") as out:
        out.write({"x": slabio.distribute(np.arange(1e6), dims=("particle",))})
    assert slabio.open(folder / name)["x"].chunks == (2**16,)


def test_numbered_files_have_all_streams(folder):
    path, options = folder / "%d.nc", {"steps_per_file": 4, "ragged": "particle", "mode": "a"}
    for numbers, rewind in ((range(12), None), (range(5, 11), {"time": 2, "day": 0})):
        with slabio.Writer(path, rewind=rewind, **options) as out:
            for number in numbers:
                out.write({**step(number), **particles(number)}, at=number / 2)
                if number % 3 == 2:
                    out.write({"mean": 1.0 * number}, at=number // 3, along="day")
    for number, means in enumerate(([2], [5], [8])):
        assert_particles(folder / f"{number}.nc", range(4 * number, min(4 * number + 4, 11)))
        assert theirs(folder / f"{number}.nc", "mean").tolist() == means


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.nc", {"steps_per_file": 2}, "one place for the number"),
        ("%d.%d.nc", {}, "one place for the number"),
        ("%d.nc", {"steps_per_file": 0}, "from 1 up"),
        ("%d.pfb", {"steps_per_file": 2}, "holds one step"),
        ("%d.pfb", {"static": {"a": 1.0}}, "several variables"),
        ("a.nc", {"ragged": "time"}, "ragged takes"),
        ("a.nc", {"static": 1.0}, "static takes"),
        ("a.nc", {"static": {"time": 1.0}}, "is static"),
    ],
)
def test_bad_arguments_are_refused_at_once(folder, name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        slabio.Writer(folder / name, **options)


@pytest.mark.skipif(slabio.world().size > 1, reason="each rank would start a server")
def test_an_object_store_takes_all_streams(bucket):
    url, static = bucket.url("a.zarr"), {"depth": field(DEPTH)}
    options = {"ragged": "particle", "static": static, "mode": "a", "chunks": {"particle": 4}}
    for numbers, rewind in ((range(4), None), (range(3, 6), {"time": 2, "day": 2})):
        with slabio.Writer(url, rewind=rewind, flush_every=3, **options) as out:
            for number in numbers:
                out.write(particles(number) | ({"w": 1.0} if rewind else {}), at=number)
                out.write({"mean": 2.0 * number}, at=number, along="day")
    assert_same(slabio.load(url, "id").gather(), cells(range(6)))
    assert_same(slabio.load(url, "mean").gather(), 2.0 * np.arange(6))
    assert_same(slabio.load(url, "w").gather(), np.repeat([np.nan, 1], 3))


def write_everything(path):
    coords = {"y": np.arange(6.0), "x": np.arange(10.0)}
    static = {"depth": field(DEPTH, coords=coords)}
    with slabio.Writer(path, static=static, ragged="particle") as out:
        for n in range(6):
            data = {"h": field(RUN[n], coords=coords), **particles(n)}
            out.write(data, at=(n, {"units": "hours since 2000-01-01"}))
            if n % 3 == 2:
                day = np.datetime64("2000-01-01") + n // 3
                out.write({"mean": field(RUN[n], coords=coords)}, at=day, along="day")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_xarray_opens_all_of_it_with_time_as_time(folder, name):
    write_everything(folder / name)
    data = on_root(lambda: xr.load_dataset(folder / name))
    assert data.time[5] == np.datetime64("2000-01-01T05")
    assert data.day[1] == np.datetime64("2000-01-02")
    assert (data.depth.dims, data["mean"].dims) == (("y", "x"), ("day", "y", "x"))
    assert data.particle_count.sample_dimension == "particle"
    assert data.particle_count.dims == ("time",) and data.id.dims == ("particle",)


def test_netcdf4_and_vtk_open_all_of_it(folder):
    reader = pytest.importorskip("vtkmodules.vtkIONetCDF").vtkNetCDFCFReader()
    write_everything(path := folder / "a.nc")
    with netCDF4.Dataset(path) as file:
        unlimited = {name for name, dim in file.dimensions.items() if dim.isunlimited()}
    assert unlimited == {"time", "day", "particle"}
    reader.SetFileName(str(path))
    reader.SphericalCoordinatesOff()
    reader.UpdateMetaData()
    reader.SetDimensions("(y, x)")
    reader.UpdateTimeStep(4.0)
    assert reader.GetOutput().GetPointData().GetArray("h").GetValue(13) == RUN[4].flat[13]
