"""Runs as they are found: incomplete, restarted, coupled to CLM."""

import os

import numpy as np
import pytest

import slabio
from slabio.file_formats.parflow import run as run_module
from tests.file_formats.parflow.support import (
    INACTIVE,
    SHAPE,
    field,
    log_of,
    make_run,
    metadata,
    values,
)
from tests.file_formats.pfb.support import read, write
from tests.support import assert_holds, assert_same, from_all, on_root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_inactive_cells_are_missing_and_survive_conversion(folder):
    path, stored = make_run(folder), values(1)
    stored[0, 0] = INACTIVE
    write(folder / "r.out.press.00001.pfb", stored)
    assert_same(slabio.open(path)["pressure"][1], np.where(stored == INACTIVE, np.nan, stored))
    slabio.convert(path, folder / "%d.pfb", "pressure")
    assert_same(read(folder / "1.pfb"), stored)


def test_a_restarted_run_takes_its_own_steps_and_their_times(folder):
    path = make_run(folder, metadata(6, 8), steps=range(4, 11))
    write(folder / "r.out.evaptrans.00004.pfb", values(0))
    dataset = slabio.open(path)
    assert (dataset["step"][...].tolist(), dataset["time"][...].tolist()) == (
        [6, 7, 8],
        [9, 10.5, 12],
    )
    assert dataset.data_variables == ["pressure", "saturation", "porosity"]


@pytest.mark.collective
def test_the_mask_marks_cells_faces_and_columns(folder):
    mask, document = np.ones(SHAPE), metadata()
    mask[:, 0, :2] = mask[1, 2, 3] = 0
    shapes = {"z-face": (3, 3, 4), "y-face": (2, 4, 4), "x-face": (2, 3, 5)}
    for place, shape in shapes.items():
        document["inputs"][f"v{place[0]}"] = field({"file": f"r.out.{place}.pfb"}) | {
            "place": place
        }
        on_root(lambda p=place, s=shape: write(folder / f"r.out.{p}.pfb", values(1, s)))
    on_root(lambda: write(folder / "r.out.mask.pfb", mask))
    blocks, path = on_root(lambda: (clm_files(folder, (0, 1, 2)), make_run(folder, document)))

    expected = {"porosity": np.where(mask, values(99), np.nan), "mask": mask}
    expected["t_soil"] = np.where(mask.any(0), blocks[:, 13:], np.nan)
    expected["swe_out"] = np.where(mask.any(0), blocks[:, 10], np.nan)
    for axis, (place, shape) in enumerate(shapes.items()):
        padded = np.pad(mask, [(int(a == axis),) * 2 for a in range(3)])
        touched = np.delete(padded, 0, axis) + np.delete(padded, -1, axis)
        expected[f"v{place[0]}"] = np.where(touched, values(1, shape), np.nan)
    for name, array in expected.items():
        assert_holds(slabio.load(path, name, split=-1), array)
        assert_holds(slabio.load(path, name, select=np.s_[1:, ..., ::2]), array[1:, ..., ::2])
    assert_holds(slabio.load(path, "porosity", mask=False), values(99))


def test_a_damaged_mask_is_an_error(folder):
    path = make_run(folder)
    write(folder / "r.out.mask.pfb", np.zeros((1, 2, 2)))
    with pytest.raises(slabio.FormatError, match=r"mask.pfb does not fit.*mask=False"):
        slabio.load(path, "porosity")
    assert_holds(slabio.load(path, "porosity", mask=False), values(99))


def test_runs_join_along_time(folder):
    paths = []
    for steps in [(0, 1), (2, 3, 4)]:
        (part := folder / str(steps[0])).mkdir()
        paths.append(make_run(part, steps=steps))
    array = slabio.load(paths, "pressure", concat="time")
    assert_holds(array, np.stack([values(step) for step in range(5)]))
    assert array.coords["step"].values.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.collective
def test_ranks_share_the_headers_of_just_the_field_asked_for(folder, monkeypatch, comm):
    path, opened, open_field = (
        on_root(lambda: make_run(folder, steps=range(12))),
        [],
        run_module.open_field,
    )
    monkeypatch.setattr(
        run_module, "open_field", lambda p, **how: opened.append(p) or open_field(p, **how)
    )
    slabio.load(path, "saturation")
    assert from_all(len(opened)) == [12 // comm.size] * comm.size
    assert all("satur" in name for name in opened)


@pytest.mark.collective
def test_a_field_without_files_is_left_out(folder):
    path = on_root(lambda: make_run(folder))
    on_root(lambda: [file.unlink() for file in folder.glob("*satur*")])
    with pytest.warns(UserWarning, match="'saturation' is left out: there is no r.out.satur"):
        assert slabio.open(path).data_variables == ["pressure", "porosity"]
    with pytest.warns(UserWarning, match="left out"), pytest.raises(KeyError, match="pressure"):
        slabio.load(path, "saturation")
    assert slabio.load(path, "pressure").shape[0] == 3


def test_a_step_that_one_field_lacks_is_missing_there(folder):
    path = make_run(folder)
    (folder / "r.out.satur.00001.pfb").unlink()
    with pytest.warns(UserWarning, match="'saturation' has no file for 1 of its steps, first .* 1"):
        array = slabio.load(path, "saturation")
    assert_holds(array, np.stack([values(50), values(0) * np.nan, values(52)]))


@pytest.mark.parametrize(("steps", "lacking"), [((0, 2, 3), 1), ((0, 1), 2), ((1, 2, 3), 0)])
def test_a_step_that_all_lack_is_a_gap(folder, steps, lacking):
    with pytest.warns(UserWarning, match=f"gap: 'time' lacks step {lacking}"):
        dataset = slabio.open(make_run(folder, metadata(0, 3), steps))
    assert dataset["time"][...].tolist() == [1.5 * step for step in steps]


@pytest.mark.parametrize(
    "log", [None, log_of([(0, 0), (1, 1)]), log_of([(0, 0), (1, 1), (2, 2)])[:-75]]
)
def test_without_all_times_the_axis_holds_step_numbers(folder, log):
    path = make_run(folder)
    (folder / "r.out.log").unlink()
    if log:
        (folder / "r.out.log").write_text(log)
    with pytest.warns(UserWarning, match="gives no time for step .* holds step numbers"):
        assert_same(slabio.open(path)["time"][...], np.arange(3))
    with pytest.raises(slabio.FormatError, match="time_units= cannot be applied"):
        slabio.open(path, time_units="hours since 2020-10-01")
    assert_holds(slabio.load(path, "porosity"), values(99))


@pytest.mark.parametrize(
    "units", ["hours", "fortnights since 2020-01-01", "days since 2020-13-01", 3]
)
def test_bad_time_units(folder, units):
    with pytest.raises(ValueError, match=r"r\.out\.pfmetadata: time_units takes"):
        slabio.open(make_run(folder), time_units=units)


def test_thickness_from_the_file_where_the_keys_do_not_give_it(folder):
    assert slabio.open(make_run(folder))["dz"][...].tolist() == [0.5, 0.5]
    document = metadata()
    keys = {"Solver.Nonlinear.VariableDz": "True", "dzScale.Type": "PFBFile"}
    document["inputs"]["configuration"]["data"] = keys
    path = make_run(folder, document)
    with pytest.warns(UserWarning, match="'dz' is left out"):
        assert "dz" not in slabio.open(path)
    write(folder / "r.out.dz_mult.pfb", values(7))
    assert_holds(slabio.load(path, "dz"), 0.5 * values(7))
    assert slabio.open(path)["z"].attrs["long_name"].startswith("nominal")


def clm_files(folder, steps):
    blocks = np.stack([values(step, (16, 3, 4)) for step in steps])
    for step, block in zip(steps, blocks, strict=True):
        write(folder / f"r.out.clm_output.{step:05d}.C.pfb", block)
    return blocks


def test_clm_output_shares_the_time_axis(folder):
    path, blocks = make_run(folder), clm_files(folder, (1, 2))
    dataset = slabio.open(path)
    assert dataset["t_soil"].dims == ("time", "soil_layer", "y", "x")
    assert_same(dataset["t_soil"][1:], blocks[:, 13:])
    assert_same(dataset["swe_out"][1:], blocks[:, 10])
    assert np.isnan(dataset["swe_out"][0]).all()


def test_clm_output_that_is_more_frequent_has_its_own(folder):
    path, blocks = make_run(folder, steps=(0, 2, 4)), clm_files(folder, (1, 2, 3, 4))
    assert slabio.load(path, "pressure").coords["time"].values.tolist() == [0, 3, 6]
    array = slabio.load(path, "t_grnd")
    assert_holds(array, blocks[:, 11])
    assert array.coords["clm_time"].values.tolist() == [1.5, 3, 4.5, 6]
    slabio.convert(path, folder / "run.nc", memory=1024)
    assert_holds(slabio.load(folder / "run.nc", "t_soil"), blocks[:, 13:])


def test_other_files_of_the_run_are_found_if_they_fit(folder):
    path = make_run(folder)
    write(folder / "r.out.overlandsum.00002.pfb", values(1, (1, 3, 4)))
    write(folder / "r.out.t_soil.00002.pfb", values(2, (10, 3, 4)))
    write(folder / "r.out.mine.pfb", values(3, (1, 2, 2)))
    write(folder / "other.out.alpha.pfb", values(4))
    with pytest.warns(UserWarning, match="'mine' is left out: .* does not fit"):
        dataset = slabio.open(path)
    assert dataset.data_variables[3:] == ["overlandsum", "t_soil"]
    assert_same(dataset["overlandsum"][2], values(1, (3, 4)))
    assert_same(dataset["t_soil"][2], values(2, (10, 3, 4)))


@pytest.mark.parametrize(
    ("item", "names"),
    [
        (
            {"file-series": "./met/N.Temp.%06d_to_%06d.pfb", "times-between": [1, 4, 3]},
            ["000001_to_000003", "000004_to_000006"],
        ),
        (
            {"file-series": "met/N.Temp.%06d.pfb", "time-range": [1, 6]},
            [f"{n:06d}" for n in range(1, 7)],
        ),
    ],
)
def test_forcing(folder, item, names):
    (folder / "met").mkdir()
    document, hours = metadata(), values(5, (6, 3, 4))
    document["inputs"]["temperature"] = field(item, "surface", "pfb 2d timeseries")
    for name, block in zip(names, np.split(hours, len(names)), strict=True):
        write(folder / f"met/N.Temp.{name}.pfb", block)
    write(folder / "met/N.Temp.000007_to_000009.pfb", hours[:3])
    array = slabio.load(make_run(folder, document), "temperature", select=slice(1, None, 2))
    assert_holds(array, hours[1::2])
    assert (array.dims[0], array.attrs["units"]) == ("forcing_time", "K")
    assert array.coords["forcing_time"].values.tolist() == [2, 4, 6]


@pytest.mark.collective
@pytest.mark.parametrize(
    ("size", "message"), [(100, "cut short"), (None, r"\(2, 3, 5\), not \(2, 3, 4\)")]
)
def test_a_listed_file_that_is_wrong_is_named(folder, size, message):
    path, bad = on_root(lambda: make_run(folder)), folder / "r.out.press.00002.pfb"
    on_root(lambda: os.truncate(bad, size) if size else write(bad, values(0, (2, 3, 5))))
    with pytest.raises(slabio.FormatError, match=rf"press\.00002\.pfb.*{message}"):
        slabio.open(path)
    assert slabio.load(path, "saturation").shape[0] == 3


def test_a_run_cannot_be_written(folder):
    with pytest.raises(ValueError, match="parflow cannot be written"):
        slabio.save(values(0), folder / "r.out.pfmetadata")
