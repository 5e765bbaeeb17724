"""Numbered files: stacked, joined, and written back."""

import os
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import pytest

import slabio
from slabio.file_formats.pfb import writer
from tests.counting import io_counters
from tests.file_formats.pfb.support import GRID, expected, marked, pack, read, sha256, write
from tests.support import assert_holds, assert_same, on_root, sample

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLM = "parflow/clm/clm_best_practices.out.clm_output.%s.C.pfb"
FORCING = "parflow/forcing/NLDAS.Temp.%s.pfb"


def read_all(data, pattern):
    return np.stack([read(path) for path in sorted(data.glob(pattern))])


def names_in(folder):
    return sorted(path.name for path in folder.glob("*.pfb"))


@pytest.mark.collective
@pytest.mark.parametrize("split", ["time", "x"])
def test_a_series_whose_topology_changes(data, split):
    array = slabio.load(data / "parflow/topology-changes", stack="time", split=split)
    assert array.dims == ("time", "z", "y", "x")
    assert array.coords["time"].values.tolist() == [0, 1, 2, 3, 4, 5]
    for step, values in enumerate(array.gather()):
        name = f"topology-changes/clm_slope.out.press.{step:05d}.pfb"
        assert sha256(values) == expected(data)[name]["sha256"]


def in_columns(values, order):
    return pack(values.shape, [((0, 0, x), values[..., x : x + 1]) for x in order])


@pytest.mark.collective
@pytest.mark.parametrize("x", [slice(None), 0, 2, [3, 1, 0]])
def test_files_that_start_alike_may_order_their_subgrids_differently(folder, x):
    values, orders = sample((4, 2, 3, 4)), [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2), (0, 1, 2, 3)]
    paths = [folder / f"{number}.pfb" for number in range(4)]
    on_root(lambda: list(map(Path.write_bytes, paths, map(in_columns, values, orders))))
    assert_holds(slabio.load(paths, stack="time", select={"x": x}), values[..., x])


def test_of_overlapping_subgrids_the_last_counts_in_every_file(tmp_path):
    for number, starts in enumerate([(0, 2, 2), (0, 2, 0)]):
        subgrids = [((0, 0, x), np.full((1, 1, 2), n)) for n, x in enumerate(starts)]
        (tmp_path / f"{number}.pfb").write_bytes(pack((1, 1, 4), subgrids))
    assert slabio.load(tmp_path, stack="time", select={"x": 0}).local.ravel().tolist() == [0, 2]


def test_a_damaged_header_in_a_series_is_found_with_its_cells(tmp_path):
    values = sample((2, 2, 3, 4))
    (tmp_path / "0.pfb").write_bytes(in_columns(values[0], (0, 1, 2, 3)))
    (tmp_path / "1.pfb").write_bytes(in_columns(values[1], (0, 1, 1, 3)))
    for select in (None, {"x": 2}):
        with pytest.raises(slabio.FormatError, match=r"1\.pfb is inconsistent.* uncovered"):
            slabio.load(tmp_path, stack="time", select=select)
    with pytest.raises(slabio.FormatError, match="uncovered"):
        slabio.open(tmp_path / "1.pfb")


def test_one_cells_series_does_not_read_every_header(tmp_path):
    values = sample((20, 1, 2, 500))
    for number, step in enumerate(values):
        (tmp_path / f"{number}.pfb").write_bytes(in_columns(step, range(500)))
    slabio.load(tmp_path / "0.pfb")  # Imports count as reading too.
    with io_counters() as counted:
        array = slabio.load(tmp_path, stack="time", select={"x": 321})
    assert_holds(array, values[..., 321])
    assert counted["syscr"] < 500 + 10 * 20


@pytest.mark.collective
def test_a_gap_warns_and_even_thinning_does_not(data):
    paths = sorted(data.glob("parflow/topology-changes/*.pfb"))
    with pytest.warns(UserWarning, match=r"gap: step 3 .* follows step 1"):
        array = slabio.load(paths[:2] + paths[3:], stack="time")
    assert array.coords["time"].values.tolist() == [0, 1, 3, 4, 5]
    assert slabio.load(paths[::2], stack="time").coords["time"].values.tolist() == [0, 2, 4]


def test_clm_variables_by_name(data):
    from parflow.tools.io import DataAccessor

    path = data / (CLM % "00002")
    block, dataset = read(path), slabio.open(path)
    assert tuple(dataset.data_variables) == DataAccessor.clm_output_variables.fget(None)
    for plane, name in enumerate(dataset.data_variables[:13]):
        assert dataset[name].dims == ("y", "x")
        assert_same(dataset[name][...], block[plane])
    assert (dataset["t_soil"].dims[0], dataset["t_grnd"].attrs["units"]) == ("soil_layer", "K")
    assert_same(dataset["t_soil"][::-3, 1], block[13:][::-3, 1])
    assert_holds(slabio.load(path), block)


def test_clm_inactive_cells_and_one_soil_layer(folder):
    block = np.arange(14 * 6.0).reshape(14, 2, 3)
    block[:, 0, 0] = -9999
    write(path := folder / "r.out.clm_output.00001.C.pfb", block)
    assert_holds(slabio.load(path), np.where(block == -9999, np.nan, block))
    assert_holds(slabio.load(path, "t_soil"), np.where(block == -9999, np.nan, block)[13:])
    assert slabio.open(path, decode=False)["swe_out"].attrs["_FillValue"] == -9999


@pytest.mark.collective
def test_clm_series(data, folder):
    blocks, pattern = read_all(data, CLM % "*"), data / (CLM % "*")
    assert_holds(slabio.load(pattern, stack="time"), blocks)
    assert_holds(slabio.load(pattern, concat=0), np.concatenate(blocks))
    array = slabio.load(pattern, "eflx_sh_tot", stack="time", split="y")
    assert_holds(array, blocks[:, 2])
    assert array.coords["time"].values.tolist() == [1, 2, 3]
    slabio.convert(pattern, folder / "clm.nc", stack="time", memory=1024)

    def check():
        with netCDF4.Dataset(folder / "clm.nc") as file:
            assert file["t_soil"].dimensions == ("time", "soil_layer", "y", "x")
            assert_same(file["t_soil"][:].data, blocks[:, 13:])
            assert_same(file["t_grnd"][:].data, blocks[:, 11])
            assert file["t_grnd"]._FillValue == -9999

    on_root(check)


@pytest.mark.collective
def test_forcing_has_z_as_time(data):
    path = data / (FORCING % "000025_to_000048")
    array = slabio.load(path, "Temp")
    assert (array.dims, array.attrs["units"]) == (("time", "y", "x"), "K")
    assert array.coords["time"].values.tolist() == list(range(25, 49))
    assert_holds(array, read(path))
    assert slabio.load(path).dims == ("z", "y", "x")


@pytest.mark.parametrize(
    ("name", "concat"), [("Temp", "time"), (None, "time"), (None, 0), (None, "z")]
)
def test_forcing_series(data, name, concat):
    days = read_all(data, FORCING % "*")
    array = slabio.load(data / (FORCING % "*"), name, concat=concat)
    assert_holds(array, np.concatenate(days))
    if concat != "z":
        assert array.coords["time"].values.tolist() == list(range(1, 49))
    (variable,) = (
        v for v in slabio.open(data / (FORCING % "*"), concat=concat).values() if v.ndim > 1
    )
    assert variable.shape == array.shape
    assert_holds(slabio.load(data / (FORCING % "*"), stack="day"), days)


def test_forcing_with_a_gap_or_a_wrong_name(data, folder):
    for steps in ("000001_to_000024", "000049_to_000072", "000100_to_000101"):
        shutil.copy(data / (FORCING % "000001_to_000024"), folder / f"N.APCP.{steps}.pfb")
    with pytest.warns(UserWarning, match="gap: step 49 .* follows step 24"):
        slabio.load(folder / "N.APCP.0000*", concat="time")
    with pytest.warns(UserWarning, match="named for 2 steps but holds 24"):
        assert slabio.load(folder / "N.APCP.000100_to_000101.pfb").dims[0] == "z"


@pytest.mark.collective
@pytest.mark.parametrize("how", ["time", "x", "convert"])
def test_a_series_is_written_back_as_parflow_wrote_it(data, folder, how):
    run, target = data / "parflow/run-2x2x1", folder / "LW.out.press.%05d.pfb"
    reading = {"stack": "time", "select": {"time": slice(1, None)}}
    if how == "convert":
        slabio.convert(run / "*.press.*", target, topology=(2, 2, 1), memory="100kB", **reading)
    else:
        array = slabio.load(run / "*.press.*", split=how, **reading)
        slabio.save(array, target, topology=(2, 2, 1))
    names = on_root(lambda: sorted(os.listdir(folder)))
    assert names == [f"LW.out.press.0000{n}.pfb{end}" for n in (1, 2) for end in ("", ".dist")]
    for name in names:
        assert (folder / name).read_bytes() == (run / name).read_bytes()


@pytest.mark.collective
@pytest.mark.parametrize("shape", [(3, 5, 6), (3, 4, 5, 6)])
def test_fields_over_time_in_bands(folder, monkeypatch, shape):
    monkeypatch.setattr(writer, "_CELLS_PER_OPENING", 10)
    values = sample(shape, "f4")
    slabio.save(slabio.distribute(values, -2), folder / "100%_%d.pfb", topology=(2, 2, 2), **GRID)
    for step in range(3):
        slabio.save(values[step], one := folder / "one.pfb", topology=(2, 2, 2), **GRID)
        assert (folder / f"100%_{step}.pfb").read_bytes() == one.read_bytes()
        assert_same(read(one), marked(values[step]).reshape(-1, 5, 6))
        on_root(lambda: None)


@pytest.mark.parametrize(
    ("coords", "numbers"),
    [
        ({}, [0, 1]),
        ({"time": [7, 3]}, [7, 3]),
        ({"time": [0.5, 1.5]}, [0, 1]),
        ({"time": ([24, 48], {"units": "hours since 2020-01-01"})}, [0, 1]),
        ({"time": [7, 3], "step": ("time", [10.0, 200.0])}, [10, 200]),
    ],
)
def test_the_numbers_of_the_files(folder, coords, numbers):
    values = sample((2, 3, 4))
    array = slabio.distribute(values, dims=("time", "y", "x"), coords=coords)
    slabio.save(array, folder / "%02d.pfb")
    assert len(names_in(folder)) == 2
    for step, number in zip(values, numbers, strict=True):
        assert_same(read(folder / f"{number:02d}.pfb")[0], marked(step))


def test_one_step_of_a_series_keeps_its_number(data, folder):
    source = data / "parflow/topology-changes"
    slabio.save(slabio.load(source, stack="time", select=4), folder / "p.%05d.pfb")
    assert_same(read(folder / "p.00004.pfb"), read(source / "clm_slope.out.press.00004.pfb"))


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("%d.%d.pfb", {}, "one place"),
        ("%d.pfb", {"dims": ("z", "y", "x")}, "no step coordinate"),
        *(
            ("%d.pfb", {"dims": ("step", "y", "x"), "coords": {"step": steps}}, "whole numbers")
            for steps in ([1, 1], [-1, 0], [0.5, 1], [np.inf, 1], ["a", "b"])
        ),
    ],
)
def test_bad_numbering(folder, name, labels, message):
    with pytest.raises(ValueError, match=message):
        slabio.save(slabio.distribute(np.ones((2, 3, 4)), **labels), folder / name)
    assert not os.listdir(folder)


@pytest.mark.collective
def test_all_files_are_replaced_or_none(folder):
    slabio.save(np.ones((2, 3, 4)), target := folder / "%d.pfb")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    on_root(lambda: None)
    values = np.zeros((5, 3, 4), np.int64)
    with pytest.raises(FileExistsError, match=r"0\.pfb"):
        slabio.save(values, target, mode="x")
    values[-1, -1, -1] = 2**53 + 1
    with pytest.raises(ValueError, match="float64"):
        slabio.save(slabio.distribute(values), target, topology=(2, 1, 1))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def numbered(numbers, value=0.0):
    values = np.full((len(numbers), 4, 6), value)
    return slabio.distribute(values, dims=("time", "y", "x"), coords={"time": list(numbers)})


@pytest.mark.collective
@pytest.mark.parametrize("how", ["save", "convert", "Writer"])
def test_a_series_keeps_its_topology_and_no_file_of_the_old_one(folder, how):
    slabio.save(numbered(range(5)), target := folder / "p.%02d.pfb", topology=(3, 2, 1))
    dist = (folder / "p.00.pfb.dist").read_text()
    slabio.save(np.ones((2, 2)), folder / "p.7.pfb")
    if how == "save":
        slabio.save(numbered(range(2), 1), target)
    elif how == "convert":
        slabio.save(numbered(range(2), 1), folder / "new.nc", "p")
        slabio.convert(folder / "new.nc", target)
    else:
        with slabio.Writer(target, mode="w") as out:
            for _ in range(2):
                out.write(np.ones((1, 4, 6)))
    assert names_in(folder) == ["p.00.pfb", "p.01.pfb", "p.7.pfb"]
    assert [path.read_text() for path in folder.glob("p.0*.dist")] == [dist, dist]


def test_later_steps_neither_replace_nor_join_a_series_unasked(folder):
    slabio.save(numbered([1, 2]), target := folder / "%d.pfb", topology=(2, 1, 1))
    for steps, mode in ([3, 4], None), ([2, 3], None), ([0], "x"):
        with pytest.raises(FileExistsError, match='mode="w" would remove them, and mode="a"'):
            slabio.save(numbered(steps), target, mode=mode)
    slabio.save(numbered([5]), target, mode="a")
    one = slabio.distribute(np.ones((4, 6)), dims=("y", "x"), coords={"step": ((), 7)})
    slabio.save(one, target)
    assert names_in(folder) == ["1.pfb", "2.pfb", "5.pfb", "7.pfb"]
    assert len({path.read_text() for path in folder.glob("*.dist")}) == 1
    slabio.save(numbered([3]), target, mode="w")
    assert sorted(os.listdir(folder)) == ["3.pfb", "3.pfb.dist"]


@pytest.mark.parametrize(
    ("kind", "marker"), [("press", np.finfo("f4").min), ("swe_out", -9999), ("clm_output", -9999)]
)
def test_inactive_cells_stay_missing_on_every_route(folder, kind, marker):
    stored, end = np.ones((2, 1, 2, 3)), ".C.pfb" if kind == "clm_output" else ".pfb"
    stored[..., 0] = marker
    for step in range(2):
        write(folder / f"r.out.{kind}.{step:05}{end}", stored[step])
    files, gaps = folder / f"r.out.*{end}", np.where(stored == 1, 1, np.nan)
    assert_holds(slabio.load(folder / f"r.out.{kind}.00001{end}"), gaps[1])
    assert_holds(loaded := slabio.load(files, stack="time"), gaps)
    assert_same(slabio.open(files, stack="time")["data"][1, 0], gaps[1, 0])
    assert_holds(slabio.load(files, stack="time", decode=False), stored)
    slabio.save(loaded, folder / "saved.nc", "v")
    for name in ("a.nc", "a.zarr", "a.h5", "a.npy"):
        slabio.convert(files, folder / name, "v", stack="time")
        assert_holds(slabio.load(folder / name, "v"), gaps)
        slabio.convert(folder / name, folder / f"back.{kind}.%d{end}", "v")
        assert_same(read(folder / f"back.{kind}.1{end}"), stored[1])
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert_same(file["v"][:].filled(np.nan), gaps)


FEW_DESCRIPTORS = """
import resource, sys, numpy as np, slabio
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
values = np.arange(300 * 6.0).reshape(300, 1, 2, 3)
slabio.save(values, sys.argv[1] + "/%05d.pfb")
assert np.array_equal(slabio.load(sys.argv[1], stack="time").local, values)
"""
KILLED = """
import os, sys, numpy as np, slabio
from slabio.engine.commit import renames
replace = renames._replace
def fatal(source, target, *others):
    return os._exit(9) if target.endswith("2.pfb") else replace(source, target, *others)
renames._replace = fatal
slabio.save(np.ones((4, 1, 2, 3)), sys.argv[1] + "/%d.pfb", topology=(2, 1, 1))
"""


def test_few_files_are_open_at_once(folder, mpi):
    mpi(0, "-c", FEW_DESCRIPTORS, folder, env={"SLABIO_THREADS": "4"})
    assert len(names_in(folder)) == 300


def test_a_kill_during_the_commit_is_completed_by_the_next_reader(folder, mpi):
    slabio.save(np.zeros((3, 1, 2, 3)), folder / "%d.pfb")
    assert mpi(0, "-c", KILLED, folder, check=False).returncode == 9
    assert read(folder / "1.pfb").all() and not read(folder / "2.pfb").any()
    assert not (folder / "2.pfb.dist").exists()
    assert_holds(slabio.load(folder / "*.pfb", stack="time"), np.ones((4, 1, 2, 3)))
    assert (folder / "2.pfb.dist").read_text() == "0\n132\n"
