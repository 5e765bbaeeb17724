"""A copy equals its source by the format's own library and tools, whatever rewrites its values."""

import itertools
import math
import shutil
import subprocess
import sys
import warnings
from functools import partial

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from h5py import h5a, h5d, h5s, h5t
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import slabio
from slabio.cli import main
from slabio.engine.commit.recovery import HiddenFolder
from slabio.file_formats.hdf5 import inspection
from tests.file_formats.hdf5 import drawn
from tests.support import on_root, sample
from tests.verbs.copy_facts import hdf5_facts, netcdf_facts, zarr_documents
from tests.verbs.copy_sources import VARIANTS, add_many, write_netcdf

DRAWN = settings(max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.filterwarnings("ignore:.*is left out:UserWarning")


def tool(*command):
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def write_hdf5(path):
    """One of everything that a catalog does not describe."""
    with h5py.File(path.with_name("outside.h5"), "w") as file:
        file["far"] = [1, 2, 3]
    with h5py.File(path, "w", userblock_size=512, track_order=True) as file:
        file["z/large"] = sample((300, 300))
        large = file["z/large"]
        file["kind"] = np.dtype([("a", ">i2"), ("b", "f8")])
        file["kind"].attrs["why"] = np.bytes_("named")
        file.create_dataset("records", data=np.ones(300, file["kind"].dtype), dtype=file["kind"])
        file.create_dataset("cells", (300,), np.dtype(("f4", (2, 3))))[...] = sample((300, 2, 3))
        full = h5t.C_S1.copy()
        full.set_size(3)
        words = h5d.create(file.id, b"words", full, h5s.create_simple((300,)))
        words.write(h5s.ALL, h5s.ALL, np.full(300, b"abc"), full)
        file["text"], file["nothing"], file["scalar"] = ["é", ""] * 150, h5py.Empty("f4"), 1.5
        file["hard"], file["z/loop"], file["z/again"] = large, file["/"], file.create_group("g")
        file["soft"], file["g/dangling"] = h5py.SoftLink("/z"), h5py.SoftLink("../missing")
        file["external"] = h5py.ExternalLink("outside.h5", "/far")
        file["pointers"] = np.array([large.ref, h5py.Reference(), file["g"].ref], h5py.ref_dtype)
        file["regions"] = np.array([large.regionref[1:3, ::100]], h5py.regionref_dtype)
        file["x"] = np.arange(300)
        file["x"].make_scale("across")
        large.dims[1].attach_scale(file["x"])
        pair = np.dtype([("to", h5py.ref_dtype), ("n", "i4")])
        for node in (file, large):
            node.attrs["z first"] = np.array(b"Zone", "S33")
            node.attrs["one"], node.attrs["empty"] = np.ones((1, 1), ">u2"), h5py.Empty("i1")
            node.attrs["refers"], node.attrs["part"] = file["text"].ref, large.regionref[0, :2]
            node.attrs["pairs"] = np.array([(file["x"].ref, 7)], pair)
            node.attrs.create("typed", np.ones((), file["kind"].dtype), dtype=file["kind"])
            bit = h5t.decode(h5t.STD_B8LE.encode()[:-2] + b"\1\0")
            h5a.create(node.id, b"flag", bit, h5s.create(h5s.SCALAR)).write(np.ones((), "u1"), bit)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@pytest.mark.collective
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_hdf5_keeps_links_types_references_and_order(folder, options):
    on_root(lambda: write_hdf5(folder / "a.h5"))
    slabio.convert(folder / "a.h5", folder / "b.h5", **options)
    without = ("storage",) if options else ()
    expected, actual = (
        on_root(lambda n=n: hdf5_facts(folder / n, without)) for n in ("a.h5", "b.h5")
    )
    assert actual == expected
    assert slabio.open(folder / "b.h5")["hard"].compression == options.get("compression")


def test_a_type_that_numpy_lacks_is_copied_by_the_library(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        times = h5d.create(file.id, b"times", h5t.UNIX_D32LE, h5s.create_simple((2,)))
        times.write(h5s.ALL, h5s.ALL, np.array([5, 6], "<i4"), h5t.UNIX_D32LE)
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    assert hdf5_facts(tmp_path / "b.h5") == hdf5_facts(tmp_path / "a.h5")


def test_a_variable_brings_what_its_references_lead_to(tmp_path):
    write_hdf5(tmp_path / "a.h5")
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", "z/large", rename="big")
    with h5py.File(tmp_path / "b.h5") as file:
        assert file[file["big"].attrs["refers"]].asstr()[0] == "é"
        assert file[file["big"].attrs["part"]].name == "/big"
    with pytest.raises(ValueError, match="refers to a region of /"):
        slabio.convert(tmp_path / "a.h5", tmp_path / "c.h5", "z/large", select=np.s_[5:])


@pytest.mark.parametrize(
    ("target", "kind"), [("elsewhere/b.h5", h5py.ExternalLink), ("data.h5", h5py.HardLink)]
)
def test_an_external_link_still_leads_to_its_values(tmp_path, target, kind):
    with h5py.File(tmp_path / "data.h5", "w") as data, h5py.File(tmp_path / "a.h5", "w") as file:
        data["v"], file["v"] = [1, 2, 3], h5py.ExternalLink("data.h5", "/v")
    (tmp_path / "elsewhere").mkdir()
    slabio.convert(tmp_path / "a.h5", tmp_path / target)
    with h5py.File(tmp_path / target) as file:
        assert (type(file.get("v", getlink=True)), file["v"][:].tolist()) == (kind, [1, 2, 3])


def test_a_plugins_filter_can_be_the_first_that_a_process_meets(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add_many(file)
        file.create_dataset("small", data=np.arange(100), **drawn.FILTERS["blosc"]())
        file.create_dataset("v", data=np.arange(10**5), **drawn.FILTERS["blosc"]())
    tool(sys.executable, "-m", "slabio", "convert", tmp_path / "a.h5", tmp_path / "b.h5")
    assert hdf5_facts(tmp_path / "b.h5") == hdf5_facts(tmp_path / "a.h5")


def test_progress_counts_what_the_library_copies(tmp_path):
    slabio.save({"small": np.ones(10), "large": np.ones(10**5)}, tmp_path / "a.h5")
    for name, nbytes in ((None, 800_080), ("small", 80)):
        seen = []
        report = partial(lambda seen, *now: seen.append(now), seen)
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", name, mode="w", progress=report)
        assert seen[-1] == (nbytes, nbytes)


@pytest.mark.parametrize("options", [{}, {"chunks": 1}])
def test_big_endian_cells_of_any_length_keep_their_values(tmp_path, options):
    dtype, cells = h5py.vlen_dtype(np.dtype(">u8")), np.empty(2, object)
    cells[:] = np.array([1, 2], ">u8"), np.array([42], ">u8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=cells, dtype=dtype).attrs.create("a", cells, dtype=dtype)
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", **options)
    assert tool("h5dump", tmp_path / "b.h5").count(b"(1, 2), (42)") == 2
    loaded = slabio.load(tmp_path / "b.h5")
    for found in (loaded.local, loaded.attrs["a"]):
        assert [cell.tolist() for cell in found] == [[1, 2], [42]]


def test_an_array_type_can_be_appended_to(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (3,), np.dtype(("i4", (2,))))[...] = np.arange(6).reshape(3, 2)
    for _ in range(2):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", append="dim_0")
    with h5py.File(tmp_path / "b.h5") as file:
        assert (file["v"].shape, file["v"][...].ravel().tolist()) == ((6,), [*range(6)] * 2)


def test_a_link_takes_the_values_when_its_target_is_dropped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"], file["w"] = [1, 2], [3]
        file["alias"], file["other"] = h5py.SoftLink("v"), h5py.SoftLink("/w")
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", drop=["v", "other"])
    with h5py.File(tmp_path / "b.h5") as file:
        assert {name: file[name][:].tolist() for name in file} == {"alias": [1, 2], "w": [3]}


@pytest.mark.sweep
@DRAWN
@given(data=st.data(), joined=st.booleans())
def test_a_drawn_hdf5_file_equals_its_copy(tmp_path_factory, data, joined):
    source, copy = (tmp_path_factory.mktemp("drawn") / name for name in ("a.h5", "b.h5"))
    with h5py.File(source, "w", **data.draw(drawn.file_options())) as file:
        drawn.create_dataset(data.draw, file, "g/v")
    # A join of one file rewrites the values, which a plain copy leaves to HDF5.
    slabio.convert([source], copy, **({"name": "g/v", "concat": 0} if joined else {}))
    assert hdf5_facts(copy) == hdf5_facts(source)


@pytest.mark.collective
@pytest.mark.parametrize("variant", VARIANTS)
def test_netcdf_keeps_its_variant_order_and_storage_through_joins_and_selections(folder, variant):
    a, b, joined, part = (folder / f"{name}.nc" for name in ("a", "b", "joined", "part"))
    on_root(lambda: (write_netcdf(a, variant), write_netcdf(b, variant, 4)))
    slabio.convert([a, b], joined, concat="time")
    slabio.convert(joined, part, select={"time": slice(4, 8)})
    slabio.convert(part, folder / "copy.nc")
    expected, actual = on_root(lambda: (netcdf_facts(b), netcdf_facts(folder / "copy.nc")))
    assert actual == expected


def draw_netcdf(draw, file):
    """Dimensions, variables and attributes in any order, with any storage that the variant has."""
    lengths = {"t": None, "x": 3, "y": 5, "z": 2}
    for dim in draw(st.permutations(list(lengths))):
        file.createDimension(dim, lengths[dim])
    types = ["i1", "i2", "i4", "f4", "f8"] + ["u2", "i8"] * (file.data_model in VARIANTS[::4])
    for name in draw(st.permutations(["x", "a", "y", "b"]))[:3]:
        dims = draw(st.sampled_from([(), ("x",), ("y", "x"), ("t", "y"), ("t",)]))
        dtype, options = np.dtype(draw(st.sampled_from(types))), {}
        if file.data_model.startswith("NETCDF4") and dims:
            options = {key: draw(st.booleans()) for key in ("zlib", "shuffle", "fletcher32")}
            options |= {"complevel": draw(st.integers(1, 9))}
            if draw(st.booleans()):
                dtype, options["endian"] = dtype.newbyteorder(">"), "big"
        fill = draw(st.sampled_from([None, False, 7]))
        variable = file.createVariable(name, dtype, dims, fill_value=fill, **options)
        shape = [lengths[dim] or 4 for dim in dims]
        variable[...] = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        attrs = {"m": "text", "k": "", "n": np.int8(1), "l": np.array([1, 2], "f4")}
        variable.setncatts({key: attrs[key] for key in draw(st.permutations(list(attrs)))})


@pytest.mark.sweep
@DRAWN
@given(data=st.data(), variant=st.sampled_from(VARIANTS), joined=st.booleans())
def test_a_drawn_netcdf_file_equals_its_copy(tmp_path_factory, data, variant, joined):
    source, copy = (tmp_path_factory.mktemp("drawn") / name for name in ("a.nc", "b.nc"))
    with netCDF4.Dataset(source, "w", format=variant) as file:
        draw_netcdf(data.draw, file)
        joined &= any(variable.dimensions[:1] == ("t",) for variable in file.variables.values())
    slabio.convert([source], copy, concat="t" if joined else None)
    assert netcdf_facts(copy) == netcdf_facts(source)


@pytest.mark.parametrize("variant", VARIANTS[:3])
@pytest.mark.parametrize(
    ("options", "dims"),
    [
        ({"select": {"y": 0}}, {"unused": 7, "x": 40, "time": 4, "letters": 3}),
        ({"select": {"y": slice(5)}}, {"unused": 7, "x": 40, "time": 4, "letters": 3, "y": 5}),
        ({"name": "field"}, {"x": 40, "time": 4, "y": 30}),
        ({"drop": ["x"]}, {"unused": 7, "x": 40, "time": 4, "letters": 3, "y": 30}),
        ({"rename": {"x": "lon"}}, {"unused": 7, "lon": 40, "time": 4, "letters": 3, "y": 30}),
    ],
)
def test_netcdf_stays_sound_when_dimensions_change(tmp_path, variant, options, dims):
    write_netcdf(tmp_path / "a.nc", variant)
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", **options)
    with netCDF4.Dataset(tmp_path / "a.nc") as old, netCDF4.Dataset(tmp_path / "b.nc") as new:
        assert {name: len(dim) for name, dim in new.dimensions.items()} == dims
        assert (new.data_model, new["field"].filters()) == (variant, old["field"].filters())
        rows = options.get("select", {}).get("y", slice(None))
        np.testing.assert_equal(new["field"][:].data, old["field"][:, rows].data)
        assert set(new["field"].dimensions) <= set(dims)
    assert b"field(time" in tool("ncdump", "-h", tmp_path / "b.nc")


@pytest.mark.parametrize(
    ("variant", "options", "result"),
    [
        ("NETCDF3_CLASSIC", {"compression": "gzip"}, "NETCDF4"),
        ("NETCDF3_CLASSIC", {"unlimited": "x"}, "NETCDF4"),
        ("NETCDF3_CLASSIC", {"variables": {"counts": {"dtype": "u2"}}}, "NETCDF3_64BIT_DATA"),
        ("NETCDF4_CLASSIC", {"variables": {"counts": {"dtype": "u2"}}}, "NETCDF4"),
        ("NETCDF4_CLASSIC", {"netcdf_format": "netcdf4"}, "NETCDF4"),
        ("NETCDF4_CLASSIC", {"netcdf_format": "cdf2"}, "NETCDF3_64BIT_OFFSET"),
    ],
)
def test_an_option_moves_to_a_variant_that_can_hold_it(tmp_path, variant, options, result):
    write_netcdf(tmp_path / "a.nc", variant)
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", **options)
    old, new = netcdf_facts(tmp_path / "a.nc"), netcdf_facts(tmp_path / "b.nc")
    assert new["/", "variant"] == result
    assert [dim[:2] for dim in new["/", "dimensions"]] == [d[:2] for d in old["/", "dimensions"]]
    for key in (("/", "members"), ("/", "attributes"), ("/field", "values")):
        assert new[key] == old[key]


@pytest.mark.parametrize(
    ("options", "changes", "chunks"),
    [
        ({"compression": "gzip"}, {}, [2, 10, 40]),
        ({"level": 2}, {"complevel": 2}, [2, 10, 40]),
        ({"shuffle": False}, {"shuffle": False}, [2, 10, 40]),
        ({"compression": "zstd"}, {"zlib": False, "zstd": True, "complevel": 3}, [2, 10, 40]),
        ({"compression": "none"}, {"zlib": False, "shuffle": False, "complevel": 0}, [2, 10, 40]),
        ({"chunks": {"y": 5}}, {}, [2, 5, 40]),
        ({"dtype": "f8"}, {}, [2, 10, 40]),
        ({"keepbits": 5}, {}, [2, 10, 40]),
        ({"name": "field", "select": {"time": 1, "x": slice(20)}}, {}, [10, 20]),
        ({"name": "field", "stack": "run"}, {}, [1, 2, 10, 40]),
    ],
)
def test_an_option_changes_only_what_it_names(tmp_path, options, changes, chunks):
    write_netcdf(tmp_path / "a.nc")
    slabio.convert([tmp_path / "a.nc"], tmp_path / "b.nc", **options)
    with netCDF4.Dataset(tmp_path / "a.nc") as old, netCDF4.Dataset(tmp_path / "b.nc") as new:
        assert new["field"].filters() == old["field"].filters() | changes
        assert new["field"].chunking() == chunks


def test_chunks_true_asks_for_the_default(tmp_path):
    write_netcdf(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", "field", chunks=True)
    slabio.save(slabio.open(tmp_path / "a.nc")["field"], tmp_path / "c.nc", chunks=True)
    copy, saved = (slabio.open(tmp_path / name)["field"] for name in ("b.nc", "c.nc"))
    assert (copy.chunks, copy.compression) == (saved.chunks, "gzip")
    assert copy.chunks != (2, 10, 40)


@st.composite
def zarr_arrays(draw):
    version = draw(st.sampled_from([2, 3]))
    kinds = [">i2", "u1", "f4", "c8", "?", "M8[s]", "S3", "U2", "V4", [("a", "i2"), ("b", "f4")]]
    dtype = draw(st.sampled_from([*kinds, str, zarr.dtype.VariableLengthBytes()]))
    options = {"dtype": dtype, "shape": (6, 4), "chunks": (draw(st.integers(1, 7)), 2)}
    name = draw(st.sampled_from(["default", "v2"])) if version == 3 else "v2"
    options["chunk_key_encoding"] = {"name": name, "separator": draw(st.sampled_from("./"))}
    if version == 2:
        codecs = [None, {"id": "zlib", "level": 7}, {"id": "lz4"}, {"id": "blosc", "shuffle": 2}]
        options["order"] = draw(st.sampled_from("CF"))
    else:
        blosc = zarr.codecs.BloscCodec(cname="zstd", shuffle="bitshuffle")
        codecs = [None, [zarr.codecs.GzipCodec(level=2), zarr.codecs.Crc32cCodec()], blosc]
        # zarr-python cannot write shards of raw or structured cells.
        if draw(st.booleans()) and dtype not in kinds[-2:]:
            options["shards"] = {"shape": (2 * options["chunks"][0], 4), "index_location": "start"}
        if draw(st.booleans()) and isinstance(dtype, str):
            options["filters"] = [zarr.codecs.TransposeCodec(order=(1, 0))]
    return version, options | {"compressors": draw(st.sampled_from(codecs))}


@pytest.mark.sweep
@settings(DRAWN, max_examples=60)
@given(drawn=zarr_arrays(), compression=st.sampled_from([None, "zstd"]))
def test_a_drawn_zarr_store_equals_its_copy(tmp_path_factory, drawn, compression):
    (version, options), folder = drawn, tmp_path_factory.mktemp("drawn")
    with warnings.catch_warnings(action="ignore"):
        group = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=version)
        array = group.create_array("v", attributes={"any": {"json": [1, None]}}, **options)
        if array.dtype.kind in "OT":
            array[:3] = np.full((3, 4), b"\xff" if array.dtype.kind == "O" else "é", object)
        else:
            array[:3] = np.ones((3, 4), "u4").astype(array.dtype)
        slabio.convert(folder / "a.zarr", folder / "b.zarr", compression=compression)
        array, copy = (zarr.open_array(folder / name / "v") for name in ("a.zarr", "b.zarr"))
        assert copy[:].tolist() == array[:].tolist()
    if compression is None:
        assert zarr_documents(folder / "b.zarr") == zarr_documents(folder / "a.zarr")
    else:
        for key in ("chunks", "shards", "dtype", "filters", "order"):
            assert getattr(copy, key) == getattr(array, key)
        assert "zstd" in type(copy.compressors[0]).__name__.lower()


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_an_appended_file_may_not_hold_the_targets_marker_as_data(tmp_path, dtype):
    for name, fill in (("a.nc", -99), ("b.nc", None)):
        with netCDF4.Dataset(tmp_path / name, "w") as file:
            file.createDimension("time", None)
            file.createVariable("v", dtype, "time", fill_value=fill)[:] = [-99, 2]
    with pytest.raises(ValueError, match="would be read back as missing"):
        slabio.convert(tmp_path / "b.nc", tmp_path / "a.nc", append="time")


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_coordinate_that_an_append_creates_has_room_for_fractions(tmp_path, suffix):
    for number, time in enumerate([[0, 1], [2.5]]):
        source = tmp_path / f"{number}{suffix}"
        slabio.save(xr.DataArray(np.ones(len(time)), {"time": time}, "time"), source, "v")
        slabio.convert(source, tmp_path / f"all{suffix}", append="time")
    assert slabio.load(tmp_path / f"all{suffix}", "time").local.tolist() == [0, 1, 2.5]


def test_a_join_inherits_no_filter_that_holds_only_the_first_files_values(tmp_path):
    for name, scale, stored, value in (("a.zarr", 1, "u1", 3.0), ("b.zarr", 8, "i4", 300.125)):
        codec = {"id": "fixedscaleoffset", "offset": 0, "scale": scale, "dtype": "f8"}
        filters = [numcodecs.get_codec(codec | {"astype": stored})]
        zarr.create_array(tmp_path / name, data=np.full(2, value), filters=filters, zarr_format=2)
    slabio.convert([tmp_path / "a.zarr", tmp_path / "b.zarr"], tmp_path / "c.zarr", concat=0)
    assert zarr.open(tmp_path / "c.zarr")[:].tolist() == [3, 3, 300.125, 300.125]


def ncdump(path):
    return tool("ncdump", "-hs", path).partition(b"\n")[2]


@pytest.mark.sweep
def test_real_netcdf_files_equal_their_copies(data, tmp_path):
    samples = data.parent / "samples"
    sources = [*data.rglob("*.nc"), *samples.rglob("*.nc"), *samples.rglob("*.exo")]
    assert sources
    for source in sources:
        slabio.convert(source, copy := tmp_path / source.name, format="netcdf", mode="w")
        assert ncdump(copy) == ncdump(source), source
        assert netcdf_facts(copy) == netcdf_facts(source), source


def read_with_own_reader(path):
    if path.suffix == ".cgns":
        return tool("cgnslist", "-a", path)
    if path.suffix == ".h5ad":
        found = pytest.importorskip("anndata").read_h5ad(path)
        return str(found), found.obs.to_csv(), found.var.to_csv(), found.X.sum()
    if path.suffix == ".mnc":
        image = pytest.importorskip("nibabel").load(path)
        return image.get_fdata().tolist(), image.affine.tolist()
    if path.suffix == ".mat":
        return repr(pytest.importorskip("mat73").loadmat(path))
    with pytest.importorskip("tables").open_file(path) as file:
        return str(file).split("\n")[2:], [
            repr(leaf.read()) for leaf in file.walk_nodes("/", "Leaf")
        ]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize(
    "name",
    [
        "adata.h5ad",
        "array_mdatom.h5",
        "cell.mat",
        "cgnslib_vers-4400.cgns",
        "slink.h5",
        "small.mnc",
    ],
)
def test_files_of_other_fields_equal_their_copies(data, tmp_path, name, options):
    if not (source := data.parent / "samples/formats" / name).exists():
        pytest.skip(f"there is no {source}")
    slabio.convert(source, copy := tmp_path / name, format="hdf5", **options)
    without = ("storage",) if options else ()
    assert hdf5_facts(copy, without) == hdf5_facts(source, without)
    if source.suffix != ".h5ad":  # h5diff 1.10 aborts on it, even beside a copy of its bytes.
        tool("h5diff", source, copy)
    if not options or source.suffix != ".h5":  # PyTables names another class for chunked arrays.
        assert read_with_own_reader(copy) == read_with_own_reader(source)


@pytest.mark.filterwarnings("ignore:.*left out of the variables")
def test_a_group_whose_name_is_not_utf8_keeps_its_members(tmp_path):
    def make():
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["v"] = [1]
            group = file.create_group(b"caf\xe9")
            group["w"], group["deep/x"], group["link"] = [2], [3], h5py.SoftLink("/v")

    on_root(make)
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert [file[b"caf\xe9"][name][0] for name in ("w", "deep/x", "link")] == [2, 3, 1]


@pytest.mark.collective
def test_small_datasets_are_copied_without_being_inspected(folder, monkeypatch):
    def write():
        write_hdf5(folder / "a.h5")
        with h5py.File(folder / "a.h5", "r+") as file:
            for name in ("hard", "z/loop", "z/again", "external"):
                del file[name]
            add_many(file)
            file["z/large"].attrs["bare"], file["short"] = file["many/v5"].ref, h5py.SoftLink("x")
            file.create_dataset("zipped", data=np.ones(99), **drawn.FILTERS["blosc"]())
            file.create_group("empty")
            file["z/large"].attrs["coordinates"] = "level"
            file["height"], file["z/level"] = 2.0, h5py.SoftLink("/height")
            for name in (b"empty", b"z/large", b"many/v9"):
                file.id.set_comment(name, b"on " + name)

    on_root(write)
    described, describe, seen = [], inspection._Hdf5Inspection._describe, []
    monkeypatch.setattr(
        inspection._Hdf5Inspection,
        "_describe",
        lambda self, name, node: described.append(name) or describe(self, name, node),
    )
    slabio.convert(folder / "a.h5", folder / "b.h5", progress=lambda *now: seen.append(now))
    assert not any(name.startswith("many/") for name in described)
    expected, actual = (on_root(lambda n=n: hdf5_facts(folder / n)) for n in ("a.h5", "b.h5"))
    assert actual == expected
    with h5py.File(folder / "b.h5") as file:
        for name in (b"empty", b"z/large", b"many/v9"):
            assert file.id.get_comment(name) == b"on " + name
    with slabio.open(folder / "a.h5") as source:
        total = sum(math.prod(v.shape) * v.dtype.itemsize for v in source.values())
    assert seen[-1][0] == seen[-1][1] == pytest.approx(total, rel=0.5)
    slabio.convert(folder / "a.h5", folder / "b.h5")  # No variable of the target vanishes.


@pytest.mark.parametrize("variant", VARIANTS[:2])
@pytest.mark.parametrize("rows", [30, 3000])
def test_a_netcdf_file_of_many_variables_equals_its_copy(tmp_path, variant, rows):
    write_netcdf(tmp_path / "a.nc", variant)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createDimension("row", rows)
        for number in range(70):
            dims = ("time", "row", "x") if number == 9 else ("time", "x")
            file.createVariable(f"v{number}", "i2", dims)[: 4 - number % 2] = number
        file.createVariable("y", "f4", ("row", "x"))[:] = 1  # Not the coordinate of y.
    seen = []
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", progress=lambda *now: seen.append(now))
    assert netcdf_facts(tmp_path / "b.nc") == netcdf_facts(tmp_path / "a.nc")
    assert ncdump(tmp_path / "b.nc") == ncdump(tmp_path / "a.nc")
    assert seen[-1][0] == seen[-1][1] > 69 * 3 * 40 * 2


def test_a_copy_leaves_the_bytes_of_a_dropped_variable_behind(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["secret"] = np.bytes_("swordfish")
        add_many(file)
    slabio.edit(tmp_path / "a.h5", drop="secret")
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    assert b"swordfish" in (tmp_path / "a.h5").read_bytes()
    assert b"swordfish" not in (tmp_path / "b.h5").read_bytes()
    assert hdf5_facts(tmp_path / "b.h5") == hdf5_facts(tmp_path / "a.h5")


@pytest.mark.parametrize(("chunks", "codec"), [(2, "gzip"), (16, "szip")])
def test_chunks_too_small_for_szip_get_gzip(tmp_path, chunks, codec):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=np.arange(100), compression="szip")
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", chunks=chunks)
    with h5py.File(tmp_path / "b.h5") as file:
        assert (file["v"].chunks, file["v"].compression) == ((chunks,), codec)
        assert file["v"][:].tolist() == list(range(100))


@pytest.mark.parametrize("options", [{}, {"concat": "time"}])
def test_a_merge_keeps_the_attribute_types_of_every_file(tmp_path, options):
    paths = []
    for name, time in itertools.product("uv", (0.0, 1.0)[: 1 + len(options)]):
        paths.append(tmp_path / f"{name}{time:.0f}.h5")
        slabio.save(xr.DataArray([time], {"time": [time]}, "time"), paths[-1], name)
        with h5py.File(paths[-1], "r+") as file:
            file[name].attrs["label"] = np.array(b"Zone", "S33")
    slabio.convert(paths, tmp_path / "b.h5", **options)
    with h5py.File(tmp_path / "b.h5") as file:
        for name in "uv":
            assert file[name].attrs.get_id("label").dtype == "S33"
            assert file[name].dims[0][0] == file["time"]


def test_a_merge_keeps_the_attribute_types_of_groups_that_the_first_file_lacks(tmp_path):
    for name in "uv":
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file[f"{name}/zone/values"] = [1.0]
            file[name].attrs["label"] = np.array(b"Base", "S33")
            file[f"{name}/zone"].attrs["main"] = file[f"{name}/zone/values"].ref
    slabio.convert([tmp_path / "u.h5", tmp_path / "v.h5"], tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        for name in "uv":
            assert file[name].attrs.get_id("label").dtype == "S33"
            assert file[file[f"{name}/zone"].attrs["main"]] == file[f"{name}/zone/values"]


@pytest.mark.parametrize(("name", "kind"), [(b"caf\xe9", h5t.STD_I32LE), (b"odd", h5t.UNIX_D32LE)])
def test_an_unreadable_dataset_among_many_is_copied(tmp_path, name, kind):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add_many(file)
        h5d.create(file.id, name, kind, h5s.create_simple((2,)))
    with pytest.warns(UserWarning, match="left out of the variables"):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    with h5py.File(tmp_path / "a.h5") as source, h5py.File(tmp_path / "b.h5") as copy:
        assert h5d.open(copy.id, name).get_type() == kind
        assert list(copy["many"]) == list(source["many"])


def test_a_copy_of_small_datasets_does_not_keep_other_writers_waiting(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add_many(file)
    locked, hidden = [], HiddenFolder(str(tmp_path / "b.h5"))
    slabio.convert(
        tmp_path / "a.h5", hidden.path, progress=lambda *_: locked.append(hidden.is_written())
    )
    assert set(locked) == {False}


def test_an_attribute_whose_name_is_not_utf8_is_copied(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=[1]).attrs[b"caf\xe9"] = 2
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert dict(file["v"].attrs) == {b"caf\xe9": 2}


def test_diff_follows_references_within_records(tmp_path, capsys):
    for name, padding, target in (("a.h5", 1, "x"), ("b.h5", 999, "x"), ("c.h5", 1, "y")):
        with h5py.File(tmp_path / name, "w") as file:
            file.attrs["padding"] = np.zeros(padding)  # It moves the objects to other addresses.
            file["x"], file["y"] = [1], [2]
            pair = np.dtype([("to", h5py.ref_dtype), ("n", "i4")])
            file["pairs"] = np.array([(file[target].ref, 7), (h5py.Reference(), 8)], pair)
    assert not main(["diff", str(tmp_path / "a.h5"), str(tmp_path / "b.h5")])
    assert main(["diff", str(tmp_path / "a.h5"), str(tmp_path / "c.h5")]) == 1
    assert "pairs: 1 of 2 cells differs" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*left out of the variables")
def test_a_small_dataset_with_a_damaged_index_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add_many(file)
        file.create_dataset("bad", data=np.arange(9), chunks=(3,))
    (tmp_path / "a.h5").write_bytes((tmp_path / "a.h5").read_bytes().replace(b"TREE\1", b"FREE\1"))
    with pytest.raises(slabio.FormatError, match=r"bad cannot be read.*skip"):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", unsupported="skip")
    assert len(slabio.open(tmp_path / "b.h5")) == 70
