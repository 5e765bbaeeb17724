"""The writer, against the formats' own libraries and against a loop of ``save(append=)``."""

import datetime
import os
import warnings

import cftime
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_same, on_root
from tests.verbs.steps import RUN, SHAPE, TARGETS, assert_steps, field, step, theirs, write

pytestmark = pytest.mark.collective


@pytest.mark.parametrize(("kind", "background"), [(k, n % 2) for n, k in enumerate(TARGETS)])
def test_steps_are_visible_after_each_commit_and_not_before(folder, kind, background):
    name, options = TARGETS[kind]
    with slabio.Writer(
        path := folder / name, flush_every=5, background=background, **options
    ) as out:
        write(out, range(2))
        assert not on_root(path.exists)
        out.flush()
        assert_steps(path, range(2))
        write(out, range(2, 7))
        if not background:
            assert_steps(path, range(5))
        assert out.steps == 7
    assert_steps(path, range(7))


@pytest.mark.sweep
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("flush_every", [1, 2, None])
@pytest.mark.parametrize("kind", TARGETS)
def test_many_steps_at_once_in_several_rounds(folder, monkeypatch, kind, flush_every, background):
    for module in ("schedule", "stepper"):
        monkeypatch.setattr(f"slabio.engine.collective.{module}.ROUND_BYTES", 300)
    name, options = TARGETS[kind]
    path = folder / name
    with slabio.Writer(path, flush_every=flush_every, background=background, **options) as out:
        for some in map(slice, (0, 3, 4, 6, 11), (3, 4, 6, 11, 12)):
            numbers = np.arange(12)[some]
            mass = slabio.distribute(numbers * 1.5, None, dims=["time"])
            out.write(
                {"h": field(RUN[some]), "u": field(-RUN[some], "x"), "mass": mass}, numbers / 2
            )
    assert_steps(path, range(12))


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_a_writer_stores_what_a_loop_of_saves_does(folder, name):
    options = {"dtype": "f4", "attrs": {"title": "run"}, "variables": {"p": {"keepbits": 5}}}
    values, start = np.random.default_rng(0).random((4, *SHAPE)), np.datetime64("2030-01-01")
    with slabio.Writer(folder / name, **options) as out:
        for n, array in enumerate(values):
            time = start + np.timedelta64(90 * n, "m") if n % 2 else start + n
            coords = {"x": (np.arange(10.0), {"units": "m"}), "time": time}
            data = {key: field(array, coords=coords, attrs={"units": "K"}) for key in "Tp"}
            with warnings.catch_warnings(action="ignore"):
                out.write(data)
                slabio.save(data, folder / f"loop{name}", append="time", **options)

    def compare():
        with (
            xr.open_dataset(folder / name) as ours,
            xr.open_dataset(folder / f"loop{name}") as loop,
        ):
            xr.testing.assert_identical(ours, loop)
            assert_same(ours["T"].values, values.astype("f4"))

    on_root(compare)


def test_variables_and_coordinates_without_the_dimension_are_stored_once(target):
    path, options = target
    depth = xr.DataArray(np.arange(10.0), dims="x")

    def dataset(n, depth):
        h = xr.DataArray(RUN[n : n + 1], dims=("time", "y", "x"))
        return xr.Dataset({"h": h, "depth": depth}, {"time": [n / 2], "y": np.arange(6.0)})

    with slabio.Writer(path, **options) as out:
        for n in range(3):
            out.write(dataset(n, depth))
        with pytest.raises(ValueError, match="'depth' differs from the one in the file"):
            out.write(dataset(3, depth + 1))
        out.write(dataset(3, depth).drop_vars("depth"))
    assert_same(theirs(path, "depth"), depth.values)
    assert_same(theirs(path, "h"), RUN[:4])


@pytest.mark.parametrize("background", [False, True])
def test_a_step_of_another_form_is_refused_and_the_writer_goes_on(target, background):
    path, options = target
    wrong = [
        (ValueError, r"h: a step has shape \(6, 10\)", {"h": field(RUN[0, :5])}),
        (TypeError, "h had the type float64 .* float32", {"h": field(RUN[0].astype("f4"))}),
        (ValueError, "this one has .*'extra'", {"extra": 1.0}),
        (ValueError, "same number of steps", {"h": field(RUN[:2])}),
        (ValueError, "dimensions", {"h": slabio.distribute(RUN[0], dims=("a", "b"))}),
    ]
    with slabio.Writer(path, background=background, **options) as out:
        write(out, [0])
        for number, (kind, message, change) in enumerate(wrong, 1):
            with pytest.raises(kind, match=message):
                out.write(step(number) | change, at=number / 2)
            write(out, [number])
        with pytest.raises(ValueError, match="this one has"):
            out.write({"h": field(RUN[0])}, at=9.0)
        with pytest.raises(ValueError, match="'time' runs along 'time' too"):
            out.write(step(0))
    assert_steps(path, range(6))


def test_a_value_that_one_rank_cannot_store_is_refused_on_all(folder, comm):
    with slabio.Writer(path := folder / "a.nc", dtype="i2") as out:
        for value in (1, 2, 1e6, 3):
            block = slabio.from_local(np.full(2, float(value if comm.rank == comm.size - 1 else 0)))
            if value < 1e6:
                out.write({"v": block})
            else:
                with pytest.raises(ValueError, match="int16"):
                    out.write({"v": block})
    assert theirs(path, "v")[:, -1].tolist() == [1, 2, 3]


def test_ranks_that_disagree_are_told_so(folder, comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    with slabio.Writer(path := folder / "a.h5") as out:
        write(out, [0])
        with pytest.raises(ValueError, match="disagree on 'mass'"):
            out.write(step(1) | {"mass": float(comm.rank)}, at=0.5)
        data = step(1)
        with pytest.raises(ValueError, match="disagree on this call"):
            out.flush() if comm.rank else out.write(data, at=0.5)
        write(out, [1])
    assert_steps(path, range(2))


@pytest.mark.parametrize("background", [False, True])
def test_the_caller_may_change_its_arrays_at_once(folder, background):
    layout = slabio.Layout(SHAPE, split=(0, 1), dims=("y", "x"), halo=1)
    h, mass = np.zeros(layout.local_shape), np.zeros(())
    with slabio.Writer(path := folder / "a.nc", chunks={"time": 4}, background=background) as out:
        for n in range(6):
            h[layout.interior], mass[...] = RUN[n][layout.part], n
            out.write({"h": layout.wrap(h), "mass": mass})
            h[...] = mass[...] = -1
    assert_same(theirs(path, "h"), RUN[:6])
    assert_same(theirs(path, "mass"), np.arange(6.0))


def test_slabs_may_change_and_may_be_cut_along_the_steps(target):
    path, options = target
    with slabio.Writer(path, **options) as out:
        for n, split in enumerate(["y", "y", "x", None, ("y", "x")]):
            out.write({"h": field(RUN[n], split)})
        out.write({"h": field(RUN[5:10], "time")})
        out.write({"h": field(RUN[10])})
    assert_same(theirs(path, "h"), RUN[:11])


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.zarr"])
def test_text_booleans_and_masks_beside_fields(folder, name):
    words = ["a", "longer", "Grüße aus der Ferne", ""]
    with slabio.Writer(path := folder / name, variables={"count": {"fill_value": -1}}) as out:
        for n, word in enumerate(words):
            count = np.ma.masked_array([n, n], [n == 2, False])
            text = np.array(word, object) if name == "a.zarr" else word
            out.write({"word": text, "even": np.bool_(n % 2 == 0), "count": count}, at=n)
    assert slabio.load(path, "word", split=None).local.tolist() == words
    assert theirs(path, "even").tolist() == [1, 0, 1, 0]
    assert theirs(path, "count").tolist() == [[0, 0], [1, 1], [-1, 2], [3, 3]]


@pytest.mark.parametrize(
    "times",
    [
        [
            np.datetime64("2030-01-01"),
            np.datetime64("2030-01-01T06:00:00.5"),
            np.datetime64("2031"),
        ],
        [datetime.datetime(2030, 1, 1, hour) for hour in range(3)],
        [cftime.Datetime360Day(2030, 2, day) for day in (28, 29, 30)],
    ],
)
def test_dates_label_steps_and_rewind_them(folder, times):
    with slabio.Writer(path := folder / "a.nc") as out:
        for n, time in enumerate(times):
            out.write({"n": n}, at=time)

    def dates():
        with xr.open_dataset(path) as dataset:
            return dataset["time"].values

    assert (on_root(dates) == np.array(times, on_root(dates).dtype)).all()
    slabio.Writer(path, mode="a", rewind=times[1]).close()
    assert theirs(path, "n").tolist() == [0, 1]


def test_times_in_other_units_are_recounted_and_must_rise(folder):
    with slabio.Writer(path := folder / "a.nc") as out:
        out.write({"n": 0}, at=(0.0, {"units": "hours since 2030-01-01"}))
        out.write({"n": 1}, at=(1, {"units": "days since 2030-01-01"}))
        with pytest.warns(UserWarning, match="runs backwards, from 24.0 to 12.0"):
            out.write({"n": 2}, at=(0.5, {"units": "days since 2030-01-01"}))
    assert theirs(path, "time").tolist() == [0, 24, 12]
    with pytest.raises(ValueError, match="drops only the last steps"):
        slabio.Writer(path, mode="a", rewind=13)


@pytest.mark.parametrize("kind", TARGETS)
def test_a_restart_drops_the_steps_after_its_checkpoint(folder, kind):
    name, options = TARGETS[kind]
    with slabio.Writer(path := folder / name, mode="a", rewind=2.0, **options) as out:
        assert out.steps == 0
        write(out, range(5))
        for n in range(5, 11):
            out.write(step(n, RUN[::-1]), at=n / 2)
    inode = on_root(lambda: path.stat().st_ino)
    with slabio.Writer(path, mode="a", rewind=2.0, **options) as out:
        assert out.steps == 5
        write(out, [5])
        assert_steps(path, range(5))
        assert on_root(lambda: path.stat().st_ino) == inode
        write(out, range(6, 9))
        assert out.steps == 9
    assert_steps(path, range(9))
    with slabio.Writer(path, mode="a", rewind=-1, **options) as out:
        write(out, [3])
    assert_steps(path, [3])


def test_rewind_keeps_a_step_whose_time_was_rounded_and_needs_a_coordinate(folder):
    with slabio.Writer(path := folder / "a.h5") as out:
        for time in np.float32([0.1, 0.2]):
            out.write({"v": 1.0}, at=time)
    assert slabio.Writer(path, mode="a", rewind=0.1).steps == 1
    slabio.save(np.ones(3), path := folder / "b.h5", "v", append="time")
    with pytest.raises(ValueError, match="no coordinate 'time' for rewind="):
        slabio.Writer(path, mode="a", rewind=0)


@pytest.mark.parametrize(
    ("dt", "count", "rewind", "kept"),
    [
        (0.1, 6, 0.3, 3),
        (0.1, 6, 0.2999, 2),
        (0.01, 400, 3.0, 300),
        (np.float32(0.1), 40, 3.3, 33),
        (3600.0, 6, 10799.0, 2),
        (1, 6, 0.1 * 3 / 0.1 - 1e-15, 3),
    ],
)
def test_rewind_allows_for_a_time_that_was_summed_up(folder, dt, count, rewind, kept):
    with slabio.Writer(path := folder / "a.h5") as out:
        for time in np.cumsum(np.full(count, dt)):
            out.write({"v": 1.0}, at=time)
    slabio.Writer(path, mode="a", rewind=rewind).close()
    assert len(theirs(path, "v")) == kept


def test_rewind_drops_nothing_until_a_new_step_fits(target, comm):
    path, options = target
    with slabio.Writer(path, **options) as out:
        write(out, range(6))
    with pytest.raises(ZeroDivisionError), slabio.Writer(path, mode="a", rewind=0.5):
        raise ZeroDivisionError
    with slabio.Writer(path, mode="a", rewind=0.5) as out:
        for message, data, at in [
            ("a step has shape", step(2) | {"h": field(RUN[2, :5])}, 1.0),
            ("runs along 'time' too", {"h": field(RUN[2])}, 1.0),
            ("has the time 0.5 already", step(2), 0.5),
        ]:
            with pytest.raises(ValueError, match=message):
                out.write(data, at=at)
    assert_steps(path, range(6))


@pytest.mark.parametrize("background", [False, True])
def test_a_repeated_time_is_refused_or_skipped_and_the_writer_goes_on(target, background):
    path, options = target
    with slabio.Writer(path, background=background, **options) as out:
        write(out, range(4))
        for number in (3, 1):
            with pytest.raises(ValueError, match=r"rewind=.*duplicates="):
                write(out, [number])
        write(out, [4])
    with slabio.Writer(path, mode="a", duplicates="first", background=background) as out:
        write(out, range(2, 8))
    assert out.steps == 8
    assert_steps(path, range(8))


def test_modes(target):
    path, options = target
    with slabio.Writer(path, mode="x", **options) as out:
        write(out, range(3))
    with slabio.Writer(path, mode="x", **options) as out, pytest.raises(FileExistsError):
        write(out, [0])
    refusal = pytest.raises(FileExistsError, match=r'mode="w" .* mode="a"')
    with refusal, slabio.Writer(path, **options) as out:
        write(out, [3])
    slabio.Writer(path, mode="w", **options).close()
    with slabio.Writer(path, mode="w", **options) as out:
        write(out, [7])
        assert_steps(path, range(3))
    assert_steps(path, [7])
    with pytest.raises(ValueError, match="is closed"):
        write(out, [8])


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("a.npy", {}, ValueError, "cannot be extended"),
        ("a.pfb", {}, ValueError, "cannot be extended"),
        ("none/a.nc", {}, FileNotFoundError, "there is no folder"),
        ("a.nc", {"rewind": 1}, ValueError, 'needs mode="a"'),
        ("a.nc", {"flush_every": 0}, ValueError, "flush_every takes"),
        ("a.nc", {"region": 0}, ValueError, "region="),
        ("a.nc", {"compresion": "gzip"}, (TypeError, ValueError), "compresion"),
    ],
)
def test_wrong_arguments_are_refused_before_the_first_step(folder, name, options, kind, message):
    with pytest.raises(kind, match=message):
        slabio.Writer(folder / name, **options)


@pytest.mark.parametrize("background", [False, True])
def test_a_series_of_pfb_files(folder, background):
    path, values = folder / "press.%05d.pfb", np.random.default_rng(0).random((6, 3, 4, 5))

    def write_some(numbers, **options):
        with slabio.Writer(path, topology=(2, 1, 1), background=background, **options) as out:
            for n in numbers:
                out.write(slabio.distribute(values[n], 1), at=n * 0.25)
        return out.steps

    assert write_some([0, 1, 2, 0, 0]) == 5
    assert write_some([3], mode="a", rewind=2) == 4
    names = [f"press.{n:05d}.pfb{end}" for n in range(4) for end in ("", ".dist")]
    assert on_root(lambda: sorted(os.listdir(folder))) == names
    assert_same(slabio.load(folder / "press.*.pfb", stack="time", split=None).local, values[:4])
    with pytest.raises(FileExistsError):
        write_some([5])
    assert write_some([5, 4], mode="w") == 2
    assert on_root(lambda: sorted(os.listdir(folder))) == names[:4]
    with slabio.Writer(folder / "b.%d.pfb") as out:
        out.write(values[0], at=24)
        with pytest.raises(FileExistsError, match=r"b\.24\.pfb"):
            out.write(values[1], at=24)
    assert_same(slabio.load(folder / "b.24.pfb", split=None).local, values[0])
