"""What is written, as zarr-python and xarray see it."""

import json
import os
import signal
import time
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio.engine.storage import files
from slabio.file_formats.zarr import FORMAT as ZARR
from slabio.file_formats.zarr import stages
from slabio.file_formats.zarr.stages import FolderStage
from tests.support import SOAK, assert_same, on_root, sample, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
versions = pytest.mark.parametrize("version", [2, 3])


def chunks_in(path):
    return sorted(key for key in snapshot(path) if key[-1].isdigit())


def step(number, **coords):
    return slabio.distribute(
        np.full((2, 5), number, "f4"), dims=("y", "x"), coords={"t": number, **coords}
    )


@versions
def test_xarray_opens_a_group_and_masks_only_what_is_marked(tmp_path, version):
    if version == 3:
        pytest.importorskip("xarray", "2026.4")  # For a complex fill value.
    path, values = tmp_path / "a.zarr", np.array([[0, 1, -9], [0, 0, 0]])
    coords = {"x": (np.arange(3.0), {"units": "m"}), "name": (("y",), np.array(["ä", ""], object))}
    attrs = {"range": np.float32([0, 1]), "nested": {"a": [None, True]}}
    array = slabio.distribute(values, dims=("y", "x"), coords=coords, attrs=attrs)
    options = {"chunks": 1, "zarr_format": version}
    slabio.save({"i": array, "f": array.with_local(values * 1.0)}, path, attrs={"a": 1}, **options)
    for name, dtype in {"marked_i": "i2", "marked_f": "f4", "marked_c": "c8"}.items():
        slabio.save(array, path, name, mode="a", dtype=dtype, fill_value=-9, **options)
    found = xr.open_zarr(path, consolidated=True, chunks=None)
    assert_same(found["i"].values, values)
    assert_same(found["f"].values, values * 1.0)
    for name in ("marked_i", "marked_f", "marked_c"):
        np.testing.assert_array_equal(found[name], np.where(values == -9, np.nan, values))
        assert slabio.load(path, name, decode=False).attrs["_FillValue"] == -9
    assert (found.attrs, found["x"].attrs) == ({"a": 1}, {"units": "m"})
    assert found["i"].attrs == {"range": [0, 1], "nested": {"a": [None, True]}}
    assert (found["i"].dims, found["name"].values.tolist()) == (("y", "x"), ["ä", ""])


@versions
def test_without_a_name_it_is_a_bare_array_unless_it_has_coordinates(tmp_path, version):
    path, options = tmp_path / "a.zarr", {"zarr_format": version}
    slabio.save(np.eye(2), path, attrs={"title": "x"}, **options)
    assert_same(zarr.open_array(path)[...], np.eye(2))
    assert zarr.open_array(path).attrs["title"] == "x"
    with pytest.raises(ValueError, match="bare array"):
        slabio.save(np.eye(2), path, "w", mode="a")
    slabio.save(step(1, y=[3, 4]), path, **options)
    assert list(slabio.load(path).coords["y"].values) == [3, 4]


@versions
@pytest.mark.parametrize(
    "values",
    [
        np.array(["", "größe", "a\0b"], object),
        np.array(["", "größe", "c"], np.dtypes.StringDType()),
        np.array(["", "größe", "c"]),
        np.array([b"", b"\xff", b"abc"]),
        np.array(["NaT", "1970-01-01", "2026-02-03"], "M8[s]"),
        np.array([0, -1, 5], "m8[ms]"),
        np.array([(0, 0), (1, 2.5), (3, -4.5)], [("a", "i2"), ("b", "f8")]),
    ],
    ids=lambda values: values.dtype.char,
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_text_times_and_records(tmp_path, version, values):
    # zarr-python 3.1 cannot read shards of records.
    shards = {"shards": 4} if version == 3 and not values.dtype.names else {}
    slabio.save(values, path := tmp_path / "a.zarr", "v", chunks=2, zarr_format=version, **shards)
    slabio.save(values[1:], path, "v", append="dim_0")
    expected = np.concatenate([values, values[1:]])
    assert zarr.open_array(path / "v")[...].tolist() == expected.tolist()
    assert_same(
        slabio.load(path).local,
        expected.astype(object if values.dtype.kind == "T" else values.dtype),
    )


@pytest.mark.parametrize("shards", [None, 2])
def test_chunk_is_left_out_only_if_its_bits_are_the_fill_value(tmp_path, shards):
    path, options = tmp_path / "a.zarr", {"chunks": 2, "shards": shards}
    slabio.save(values := np.array([0, 0, 0, -0.0, 0, 1, 0]), path, fill_value=0, **options)
    assert chunks_in(path) == ["c/1", "c/2"]
    assert_same(zarr.open_array(path)[...], values)
    slabio.save(0.0, path, region=5)
    assert chunks_in(path) == ["c/1"]
    slabio.save(values := np.array([np.nan, np.nan, np.nan, -np.nan, 0, 0]), path, **options)
    assert chunks_in(path) == ["c/1", "c/2"]
    assert_same(zarr.open_array(path)[...], values)


@versions
@pytest.mark.parametrize("dtype", ["f2", "f4", "c16"])
def test_a_lost_chunk_of_floats_is_nan_and_zeros_are_stored(tmp_path, version, dtype):
    slabio.save(np.zeros(4, dtype), path := tmp_path / "a.zarr", "v", chunks=2, zarr_format=version)
    (path / chunks_in(path)[-1]).unlink()
    for found in (slabio.load(path).local, xr.open_zarr(path)["v"].values):
        np.testing.assert_array_equal(found, [0, 0, np.nan, np.nan])


def test_null_fill_value_leaves_no_chunk_undefined(tmp_path):
    slabio.save(np.zeros(4, int), path := tmp_path / "a.zarr", chunks=2, zarr_format=2)
    assert json.loads((path / ".zarray").read_text())["fill_value"] is None
    assert chunks_in(path) == ["0", "1"]


def test_blosc_shuffles_whole_values(tmp_path):
    slabio.save(np.arange(4096.0), tmp_path / "a.zarr", compression="blosc")
    assert (tmp_path / "a.zarr/c/0").read_bytes()[3] == 8  # The frame's item size.


def test_shards_take_the_forms_of_chunks(tmp_path):
    array = slabio.distribute(np.zeros((900, 700)), dims=("y", "x"), coords={"y": np.arange(900)})
    for options, expected in [
        ({"shards": {"y": 600}}, ((150, 700), (600, 700))),
        ({"shards": -1, "chunks": 256}, ((256, 256), (1024, 768))),
    ]:
        slabio.save(array, tmp_path / "a.zarr", "v", **options)
        group = zarr.open_group(tmp_path / "a.zarr")
        assert ((group["v"].chunks, group["v"].shards), group["y"].shards) == (expected, None)


@pytest.mark.collective
@pytest.mark.parametrize("shards", [None, (40, 512)])
def test_bytes_depend_on_neither_ranks_nor_threads(folder, monkeypatch, shards):
    values, options = sample((50, 700)), {"chunks": (4, 256), "shards": shards}
    monkeypatch.setenv("SLABIO_THREADS", "1")
    on_root(lambda: slabio.save(values, folder / "one.zarr", comm=slabio.SELF, **options))
    monkeypatch.setenv("SLABIO_THREADS", "3")
    slabio.save(slabio.distribute(values, 1), folder / "all.zarr", **options)
    assert on_root(lambda: snapshot(folder / "one.zarr") == snapshot(folder / "all.zarr"))


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (np.ones(2, np.longdouble), {}, TypeError, "Zarr cannot hold"),
        (np.ones(2, np.dtype("i1,f8", align=True)), {}, TypeError, "Zarr cannot hold"),
        (np.array(["a", 1], object), {}, TypeError, "must be str, not int"),
        (np.array(["\udc80"], object), {}, ValueError, "UTF-8, which cannot hold"),
        ({"\ud800": [1]}, {}, ValueError, "name"),
        (np.ones(4), {"attrs": {"z": 1j}}, TypeError, "attribute 'z'"),
        (np.ones(4), {"zarr_format": 4}, ValueError, "must be 2 or 3"),
        (np.ones(4), {"zarr_format": 2, "shards": 2}, ValueError, "needs zarr_format=3"),
        (np.ones(4), {"shards": 3, "chunks": 2}, ValueError, "do not divide"),
        (np.ones(4), {"shuffle": "bit"}, TypeError, "True or False"),
        (np.ones(4), {"shards": 0}, ValueError, "positive lengths"),
        (np.ones(4), {"shards": (2, 2)}, ValueError, "one length for each axis"),
        (np.ones(4), {"shards": {"q": 2}}, ValueError, "no dimension 'q'"),
        ({"a": [1], "a/b": [2]}, {}, ValueError, "both a group and a variable"),
        ({"v/c": [1]}, {"mode": "a"}, ValueError, "both a group and a variable"),
        ({"g": [1]}, {"mode": "a"}, ValueError, "both a group and a variable"),
        ({"notes": [1]}, {"mode": "a"}, FileExistsError, "not a Zarr array"),
        ({"w": [1]}, {"mode": "a", "zarr_format": 2}, ValueError, "zarr_format=3, not 2"),
        *(({name: [1]}, {}, ValueError, "name") for name in ("zarr.json", "...", "__a", "a\\..")),
    ],
)
def test_refused_save_leaves_the_store(tmp_path, data, options, error, message):
    slabio.save({"v": np.arange(3), "g/u": np.arange(2)}, path := tmp_path / "a.zarr")
    (path / "notes").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(error, match=message) as caught:
        slabio.save(data, path, **{"mode": "w"} | options)
    assert "a.zarr" in str(caught.value)
    assert snapshot(tmp_path) == before


def test_what_is_not_a_store_is_never_replaced(tmp_path):
    (tmp_path / "folder.zarr").mkdir()
    (tmp_path / "folder.zarr/thesis.txt").write_text("years of work")
    (tmp_path / "file.zarr").write_text("more")
    before = snapshot(tmp_path)
    for name in ("folder.zarr", "file.zarr"):
        with pytest.raises(FileExistsError, match="not a Zarr store"):
            slabio.save(np.ones(2), tmp_path / name)
        with pytest.raises(slabio.FormatError, match=name):
            slabio.save(np.ones(2), tmp_path / name, "v", mode="a")
    assert snapshot(tmp_path) == before
    (tmp_path / "empty.zarr").mkdir()
    slabio.save(step(0), tmp_path / "empty.zarr", "v", append="t")
    assert zarr.open_array(tmp_path / "empty.zarr/v").shape == (1, 2, 5)


@versions
def test_consolidated_metadata_follows_every_update(tmp_path, version):
    def shapes(group=""):
        members = zarr.open_consolidated(path / group, mode="r").members(max_depth=None)
        return {name: node.shape for name, node in members if isinstance(node, zarr.Array)}

    path = tmp_path / "a.zarr"
    slabio.save(step(0), path, "g/v", append="t", zarr_format=version)
    zarr.consolidate_metadata(path / "g")
    slabio.save(step(1), path / "g", "v", append="t")
    slabio.save([1, 2], path, "h/i/w", mode="a", attrs={"title": "new"})
    assert shapes() == {"g/v": (2, 2, 5), "g/t": (2,), "h/i/w": (2,)}
    assert shapes("g") == {"v": (2, 2, 5), "t": (2,)}
    slabio.save([1, 2, 3], path / "h", "other", mode="w")
    slabio.save([1], path / "g/bare")
    assert shapes() == {"g/v": (2, 2, 5), "g/t": (2,), "g/bare": (1,), "h/other": (3,)}
    assert zarr.open_consolidated(path).attrs["title"] == "new"
    with pytest.raises(ValueError, match="within the array"):
        slabio.save([1], path / "g/v/inner", format="zarr")


def test_append_to_what_xarray_wrote_keeps_its_packing(tmp_path):
    dataset = xr.Dataset({"v": (("t", "x"), [[1.5, np.nan]])}, {"t": [0]})
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (4, 2)}
    dataset.to_zarr(path := tmp_path / "a.zarr", encoding={"v": packing})
    new = slabio.distribute(np.array([np.nan, 0]), dims=("x",), coords={"t": 1})
    slabio.save(new, path, "v", append="t")
    np.testing.assert_array_equal(xr.open_zarr(path)["v"], [[1.5, np.nan], [np.nan, 0]])


def test_append_does_not_serve_chunks_left_beyond_the_end(tmp_path):
    slabio.save(np.ones((2, 3)), path := tmp_path / "a.zarr", chunks=1)
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(document | {"shape": [1, 3]}))
    slabio.save(np.zeros(3), path, append="dim_0")
    assert_same(zarr.open_array(path)[1], np.zeros(3))


@versions
def test_append_looks_at_no_earlier_step(tmp_path, monkeypatch, version):
    listdir = os.listdir

    def calls_after(steps):
        path, seen = tmp_path / f"{steps}.zarr", []
        values = slabio.distribute(np.ones((steps, 4)), dims=("t", "x"))
        slabio.save(values, path, "v", chunks=(1, 2), zarr_format=version)
        with monkeypatch.context() as patch:
            for name in ("open", "stat", "lstat", "rename", "fsync"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *a, real=real, **k: seen.append(1) or real(*a, **k))
            for name in ("scandir", "listdir"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda p, real=real: seen.extend(listdir(p)) or real(p))
            slabio.save(np.ones(4), path, "v", append="t")
        return len(seen)

    calls_after(1)
    assert calls_after(2) == calls_after(60)


@pytest.mark.parametrize("chunks", [50, 1])
def test_old_data_is_given_up_only_for_synced_data(tmp_path, monkeypatch, chunks):
    synced, path = [], tmp_path / "a.zarr"
    monkeypatch.setattr(files, "sync_path", lambda name: synced.append(name))
    monkeypatch.setattr(files, "_sync_file_system", lambda _: synced.append("all") or True)
    slabio.save(np.ones(100), path, chunks=chunks)
    assert not synced
    for options in ({}, {"region": ...}):
        slabio.save(np.ones(100), path, chunks=chunks, **options)
        names = {Path(name).name.rpartition("-")[2] for name in synced}
        assert names >= ({"zarr.json", "0", "1", "c"} if chunks == 50 else {"all"})
        synced.clear()


def test_the_folders_above_a_draft_are_synced(tmp_path, monkeypatch):
    synced, path = set(), tmp_path / "a.zarr"
    slabio.save({"g/a": np.ones(2)}, path)
    monkeypatch.setattr(files, "sync_path", lambda name: synced.add(Path(name)))
    slabio.save({"g/b": np.ones(2)}, path, mode="a")
    (draft,) = (name for name in synced if name.name == "b")
    assert {draft.parent, draft.parent.parent} <= synced


def save_version(path, how, number):
    array = step(number, t=1 if how == "region" else number)
    pair = {"v": array, "w": array}
    options = {"replace": {}, "append": {"append": "t"}, "region": {"region": ...}}[how]
    slabio.save(pair, path, chunks={"x": 2}, **options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("how", ["replace", "append", "region"])
def test_killed_save_leaves_one_whole_version(tmp_path, how):
    path, random, last = tmp_path / "a.zarr", np.random.default_rng(0), 1
    save_version(path, "append" if how == "append" else "replace", last)
    for _ in range(200 if SOAK else 5):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                for number in range(last + 1, last + 1000):
                    save_version(path, how, number)
                    os.write(writer, b".")
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb", buffering=0) as returns:
            assert returns.read(1)
            time.sleep(random.uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            returned = last + 1 + len(returns.readall())
        v, w = (slabio.load(path, name).local for name in "vw")
        last = int(v.flat[-1])
        assert last in (returned, returned + 1)
        numbers = np.arange(1, last + 1).reshape(-1, 1, 1) if how == "append" else last
        assert (v == numbers).all() and (w == numbers).all()
        assert_same(zarr.open_consolidated(path, mode="r")["w"][...], w)
    save_version(path, how, last + 1)
    assert os.listdir(tmp_path) == ["a.zarr"]


@versions
@pytest.mark.parametrize(("fill", "spelled"), [(np.nan, "NaN"), (-np.inf, "-Infinity")])
def test_documents_and_edge_chunks_are_as_specified(tmp_path, version, fill, spelled):
    """JSON has no NaN, and a chunk that overhangs the array is stored whole."""
    options = {"chunks": 2, "compression": "none", "fill_value": fill, "zarr_format": version}
    slabio.save(np.array([1.0, 2, 3]), path := tmp_path / "a.zarr", "v", **options)
    files = snapshot(path)
    documents = {
        key: json.loads(data, parse_constant=pytest.fail)
        for key, data in files.items()
        if not key[-1].isdigit()
    }
    mark, edge = ("v/.zarray", "v/1") if version == 2 else ("v/zarr.json", "v/c/1")
    assert documents[mark]["fill_value"] == spelled
    assert files[edge] == np.array([3, fill], "<f8").tobytes()


@pytest.mark.parametrize(
    ("codec", "inexact"),
    [
        (numcodecs.FixedScaleOffset(0, 2, "<f8", "u1"), 1000),
        (numcodecs.Quantize(1, "<f8"), 0.123),
        (numcodecs.BitRound(3), 1.01),
        (numcodecs.AsType("<f4", "<f8"), 0.1),
        (numcodecs.Delta("<f8"), 1e300),
    ],
    ids=lambda value: getattr(value, "codec_id", ""),
)
@pytest.mark.parametrize("version", [2, 3, "sharded"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_the_codecs_would_change_is_refused(tmp_path, codec, inexact, version):
    options = {"zarr_format": 2, "filters": [codec]}
    if version != 2:
        config = codec.get_config()
        named = {"name": f"numcodecs.{config.pop('id')}", "configuration": config}
        options = {"filters": [named], "shards": (8,) if version == "sharded" else None}
    path, values = tmp_path / "a.zarr", np.array([1.0, 2, 3, 4, 5])
    # Some of the codecs cannot hold the fill value, which does not matter beyond the array's end.
    zarr.create_array(path, data=values, chunks=(4,), fill_value=np.nan, **options)
    before = snapshot(tmp_path)
    for update in ({"region": slice(0, 2)}, {"append": "dim_0"}):
        with pytest.raises(ValueError, match=r"a\.zarr.*cannot store .* exactly"):
            slabio.save(np.array([inexact, 1.0]), path, **update)
    assert snapshot(tmp_path) == before
    slabio.save(np.array([0.5, 6]), path, region=slice(3, 5))
    slabio.save(np.array([7.0]), path, append="dim_0")
    assert zarr.open_array(path)[...].tolist() == [1, 2, 3, 0.5, 6, 7]


@versions
@pytest.mark.parametrize("compression", ["zstd", "gzip", "blosc"])
def test_shuffle_shrinks_floats_in_a_form_that_other_readers_know(tmp_path, version, compression):
    values, sizes = 280 + np.random.default_rng(0).normal(size=(2, 9000)).cumsum(1) / 100, {}
    for shuffle in (False, True):
        options = {"compression": compression, "shuffle": shuffle, "zarr_format": version}
        slabio.save(
            {"v": values, "name": np.array(["a", "b"], object)},
            path := tmp_path / "a.zarr",
            **options,
        )
        sizes[shuffle] = sum(map(len, snapshot(path / "v").values()))
    assert sizes[True] < 0.95 * sizes[False]
    assert_same(xr.open_zarr(path, chunks=None)["v"].values, values)
    assert_same(slabio.load(path, "v").local, values)
    spec = {"driver": "zarr" if version == 2 else "zarr3", "kvstore": f"file://{path}/v"}
    assert_same(pytest.importorskip("tensorstore").open(spec).result().read().result(), values)


@pytest.mark.parametrize("shards", [None, (2, 3, 8)])
@pytest.mark.parametrize("orders", [[(2, 1, 0)], [(1, 2, 0)], [(1, 2, 0), (0, 2, 1)]])
def test_text_behind_transposes_keeps_its_places(tmp_path, orders, shards):
    values = np.arange(48).reshape(2, 3, 8).astype(str).astype(object)
    options = {"chunks": (2, 3, 4), "shards": shards}
    options["filters"] = [zarr.codecs.TransposeCodec(order=order) for order in orders]
    array = zarr.create_array(path := tmp_path / "a.zarr", shape=values.shape, dtype=str, **options)
    slabio.save(values, path, region=...)
    assert array[...].tolist() == values.tolist()


def test_text_that_a_nested_transpose_would_misplace_is_refused_or_kept_in_place(tmp_path):
    inner = [zarr.codecs.TransposeCodec(order=(1, 0)), zarr.codecs.VLenUTF8Codec()]
    shard = zarr.codecs.ShardingCodec(chunk_shape=(2, 2), codecs=inner)
    options = {"chunks": (2, 2), "shards": (2, 2), "serializer": shard, "compressors": None}
    array = zarr.create_array(path := tmp_path / "a.zarr", shape=(2, 2), dtype=str, **options)
    expected = [["a", "b"], ["c", "d"]]
    try:
        slabio.save(np.array(expected, object), path, region=...)
    except ValueError as error:  # Whether the cells move depends on the version of zarr-python.
        assert "cannot store b exactly" in str(error)
        expected = [["", ""], ["", ""]]
    assert array[...].tolist() == expected


def step_of(number):
    return {name: xr.DataArray(np.full(4, number + 0.5), dims="x") for name in "ab"}


@pytest.mark.parametrize("version", [2, 3])
def test_a_writer_commits_again_without_planning_or_copies_of_folders(
    tmp_path, monkeypatch, version
):
    path, moved = tmp_path / "a.zarr", []
    with slabio.Writer(path, flush_every=1, zarr_format=version, chunks={"time": 2}) as out:
        out.write(step_of(0), at=0)
        zarr.open_array(path / "a", mode="r+").attrs["seen"] = 0  # This adds default fields too.
        out.write(step_of(1), at=1)
        monkeypatch.setattr(type(ZARR), "inspect", None)
        move = FolderStage.move
        monkeypatch.setattr(FolderStage, "move", lambda *a: moved.append(a[1]) or move(*a))
        for number in range(2, 5):
            out.write(step_of(number), at=number)
            zarr.open_array(path / "a", mode="r+").attrs["seen"] = number
    assert {Path(source).relative_to(tmp_path).parts[2][:2] for source in moved} == {"at"}
    found = xr.open_zarr(path, consolidated=False)
    assert found["b"].values[:, 0].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert (found["time"].values.tolist(), found["a"].attrs["seen"]) == ([0, 1, 2, 3, 4], 4)
    assert xr.open_zarr(path, consolidated=True).sizes["time"] == 5


def test_a_writer_follows_an_array_that_gets_other_codecs_between_commits(tmp_path):
    with slabio.Writer(path := tmp_path / "a.zarr", flush_every=1) as out:
        out.write(step_of(0), at=0)
        old = zarr.open_array(path / "a")
        like = {"chunks": old.chunks, "dimension_names": ("time", "x"), "compressors": None}
        zarr.create_array(path / "a", data=old[...], overwrite=True, **like)
        out.write(step_of(1), at=1)
    assert zarr.open_array(path / "a")[:, 0].tolist() == [0.5, 1.5]


def test_on_several_hosts_each_rank_syncs_its_own_drafts(tmp_path, monkeypatch):
    slabio.save(np.ones(4), path := tmp_path / "a.zarr", "v", chunks=2)
    synced, begin = [], FolderStage.__init__
    monkeypatch.setattr(FolderStage, "__init__", lambda *a, **k: begin(*a, **k | {"hosts": 2}))
    monkeypatch.setattr(stages, "sync_paths", lambda *_: None)  # Rank 0's, for the documents.
    monkeypatch.setattr(files, "sync_path", lambda name: synced.append(os.path.getsize(name)))
    slabio.save(np.arange(4.0), path, "v", region=...)
    assert {chunk.stat().st_size for chunk in (path / "v/c").iterdir()} <= set(synced)
