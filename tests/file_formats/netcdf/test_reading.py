"""Classic netCDF against its specification, netCDF4 and SciPy."""

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import netcdf_file

import slabio
from tests.counting import memory_cap
from tests.file_formats.netcdf.support import (
    RECORDS,
    VERSIONS,
    assert_reads_as_netcdf4,
    steps_of,
    write,
)
from tests.file_formats.pfb.support import renew
from tests.support import assert_holds, assert_same

versions = pytest.mark.parametrize("version", VERSIONS)


@versions
@pytest.mark.parametrize("names", [tuple(RECORDS), ("flag",), ("u",), ("flag", "u"), ()])
@pytest.mark.parametrize("records", [0, 1, 4])
def test_records_with_and_without_padding(folder, version, names, records):
    assert_reads_as_netcdf4(write(folder / "a.nc", version, records, names))


def test_selections_of_interleaved_records(folder):
    path = write(folder / "no suffix", records=9)
    array = slabio.load(path, "u", split="x", select={"t": [8, 0, 3], "y": slice(None, None, -2)})
    assert_holds(array, steps_of("u", 9)[[8, 0, 3], ::-2])
    assert_same(array.coords["t"].values, steps_of("t", 9)[[8, 0, 3]])


@versions
@pytest.mark.parametrize("names", [tuple(RECORDS), ("flag",), ("flag", "u")])
def test_a_streamed_file_has_as_many_records_as_are_whole(folder, version, names):
    path = write(folder / "a.nc", version, 5, names)
    data = bytearray(path.read_bytes())
    width = 8 if version == 5 else 4
    data[4 : 4 + width] = b"\xff" * width
    for cut, records in [(0, 5), (4, 4)]:
        path.write_bytes(data[: len(data) - cut])
        for name in names:
            assert_same(slabio.open(path, decode=False)[name][...], steps_of(name, records))


def test_the_last_padding_may_be_missing(folder):
    path = write(folder / "a.nc", names=("flag", "u"))
    path.write_bytes(path.read_bytes()[:-2])
    assert_holds(slabio.load(path, "u"), steps_of("u", 4))


def test_a_file_without_anything(folder):
    netCDF4.Dataset(folder / "a.nc", "w", format=VERSIONS[1]).close()
    assert len(slabio.open(folder / "a.nc")) == 0


@pytest.mark.parametrize("version", [2, 5])
def test_a_variable_beyond_4_gib(folder, version):
    """Its size does not fit CDF-2's field. The file has holes, so it takes no room."""
    with netCDF4.Dataset(folder / "a.nc", "w", format=VERSIONS[version]) as file:
        file.set_fill_off()
        file.createDimension("y", 70_000)
        file.createDimension("x", 10_000)
        file.createVariable("v", "f8", ("y", "x"))[-1, -3:] = [1, 2, 3]
    slabio.save(4.0, folder / "a.nc", "v", region=(-1, -4))
    assert slabio.open(folder / "a.nc")["v"][-1, -5:].tolist() == [0, 4, 1, 2, 3]


def test_scipy_stores_scalars_behind_the_records(folder):
    with netcdf_file(folder / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createVariable("scalar", "f8", ()).data[...] = 2.5
        file.createVariable("v", "i4", ("t",))[:1] = [6]
    slabio.save(slabio.distribute(np.int32([7, 8]), dims=["t"]), folder / "a.nc", "v", append="t")
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert (file["scalar"][...], file["v"][:].tolist()) == (2.5, [6, 7, 8])


def test_attributes_of_every_kind(folder):
    with netCDF4.Dataset(folder / "a.nc", "w", format=VERSIONS[5]) as file:
        file.setncatts({code: np.arange(3, dtype=code) for code in ("i1", "u2", "i8", "u8", "f4")})
        file.setncatts({"empty": "", "none": np.float32([]), "näme": "°C", "big": np.uint64(2**63)})
        file.createVariable("letter", "S1", fill_value=b"?")
    assert_reads_as_netcdf4(folder / "a.nc")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"level", b"../..", "does not allow the name"),
        (b"word", b"flag", "'flag' occurs twice"),
        (b"word", b"w\xffrd", "not UTF-8"),
        (b"y\0\0\0\0\0\0\3", b"y\0\0\0\0\0\0\0", "several dimensions are unlimited"),
        (b"x\0\0\0\0\0\0\5", b"x\0\0\0\x7f\0\0\5", "cut short: the variable 'word' needs"),
        (b"?\x80\0\0\0\0\0\3", b"?\x80\0\0\0\0\0\4", "'scalar' starts at byte .* 'level' goes on"),
        (b"CDF\1\0\0\0\4", b"CDF\1\0\0\0\5", "cut short: record 5 of 't'"),
        (b"\0\0\0\x0a\0\0\0\3", b"\0\0\0\x0a\x7f\0\0\3", "the limit is 1048576"),
        (b"title\0\0\0\0\0\0\2", b"title\0\0\0\0\0\0\x0a", "CDF-1 has no type number 10"),
        (b"title\0\0\0\0\0\0\2\0", b"title\0\0\0\0\0\0\2\x7f", "cut short: its header needs"),
    ],
)
def test_damage_is_named(folder, old, new, message):
    data = write(path := folder / "a.nc").read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
    with pytest.raises(slabio.FormatError, match=rf"a\.nc .*{message}"):
        slabio.open(path)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classic")
    return folder, [write(folder / f"{v}.nc", v, 2).read_bytes() for v in VERSIONS]


def test_every_cut_is_refused(originals):
    folder, (data, *_) = originals
    for size in range(4, len(data)):
        renew(folder / "cut.nc", data[:size])
        with pytest.raises(slabio.FormatError, match="cut short"):
            slabio.open(folder / "cut.nc")


WORDS = st.sampled_from([0, 1, 2, 3, 6, 11, 12, 33, 2**31 - 1, 2**31, 2**32 - 1]) | st.integers(
    0, 900
)


@given(st.integers(0, 2), st.lists(st.tuples(st.integers(1, 200), WORDS), min_size=1, max_size=3))
@memory_cap()
def test_fuzzed_headers_give_netcdf4s_values_or_a_format_error(originals, which, changes):
    folder, files = originals
    data, path = bytearray(files[which]), folder / "fuzzed.nc"
    for word, value in changes:
        at = 4 * (word % (len(data) // 4 - 1) + 1)
        data[at : at + 4] = value.to_bytes(4)
    renew(path, data)
    try:
        ours = {name: v[...] for name, v in slabio.open(path, decode=False).items()}
    except slabio.FormatError:
        return
    assert sum(values.nbytes for values in ours.values()) <= len(data)
    if b"\xff" * 4 in data[4:12]:
        return  # The C library does not know streamed files.
    try:
        theirs = netCDF4.Dataset(path)
    except (OSError, UnicodeError):
        return  # It also insists on the order of the variables.
    with theirs:
        theirs.set_auto_maskandscale(False)
        for name, values in ours.items():
            assert_same(values, np.asarray(theirs[name][...], theirs[name].dtype))


@pytest.mark.parametrize("format", ["NETCDF4", *VERSIONS.values()])
def test_values_are_read_by_the_engine_and_not_by_a_library(folder, monkeypatch, format):
    values = steps_of("v", 4)
    with netCDF4.Dataset(folder / "a.nc", "w", format=format) as file:
        for dim, n in (("t", None), ("y", 4), ("x", 5)):
            file.createDimension(dim, n)
        file.createVariable("fixed", "f4", ("y", "x"))[:] = values
        file.createVariable("records", "f4", ("t", "x"), zlib=format == "NETCDF4")[:] = values
    dataset = slabio.open(folder / "a.nc")
    monkeypatch.delattr(h5py.File, "__init__")
    monkeypatch.delattr(netCDF4, "Dataset")
    for name in ("fixed", "records"):
        assert_holds(dataset[name].load(), values)
