"""Zipped Zarr, NPZ and gzipped files, as zarr-python, NumPy, zipfile and gzip write them."""

import gzip
import io
import os
import pickle
import shutil
import struct
import warnings
import zipfile

import numpy as np
import pytest
import zarr

import slabio
from slabio import FormatError
from slabio.engine.storage import inflated
from slabio.errors import FileChangedError
from tests.references.support import GZIP, assert_like_sources, write_months
from tests.support import assert_holds, assert_same, on_root, sample, snapshot

VALUES = sample((12, 10), "f4")


def write_zarr(store, **options):
    group = zarr.open_group(store, mode="w", zarr_format=options.pop("zarr_format", 3))
    array = group.create_array("g/v", shape=(12, 10), dtype="f4", chunks=(3, 5), **options)
    array[...] = VALUES
    with warnings.catch_warnings(action="ignore"):
        array.attrs["units"] = "K"  # In a zip file, this adds a second member of the same name.


def zipped(path, compression=zipfile.ZIP_STORED, **options):
    store = zarr.storage.ZipStore(path, mode="w", compression=compression)
    with store, warnings.catch_warnings(action="ignore"):
        write_zarr(store, **options)
    return path


def gzipped(path):
    with open(path, "rb") as plain, gzip.open(f"{path}.gz", "wb") as packed:
        shutil.copyfileobj(plain, packed)
    return f"{path}.gz"


def patch_directory(path, member, offset, number):
    """Set a 4-byte field of a member's entry in the central directory."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(member.encode()) - 46 + offset, number)
    path.write_bytes(data)


@pytest.mark.collective
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (6, 10)}], ids=["v2", "shards"])
def test_zipped_zarr(folder, compression, options):
    path = on_root(lambda: zipped(folder / "a.zarr.zip", compression, **options))
    assert_holds(array := slabio.load(path, split=1), VALUES)
    assert array.attrs["units"] == "K"
    assert_holds(slabio.load(path, "g/v", select=(slice(4, 9), 7)), VALUES[4:9, 7])


def test_a_zipped_folder(folder):
    write_zarr(folder / "a.zarr")
    path = shutil.make_archive(folder / "download", "zip", folder, "a.zarr")
    assert_holds(slabio.load(path, "g/v"), VALUES)
    assert_holds(slabio.load(path, "g/v", format="zarr"), VALUES)
    slabio.convert(path, folder / "b.zarr")
    assert_same(zarr.open_array(folder / "b.zarr/g/v")[...], VALUES)


@pytest.mark.collective
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(folder, save):
    arrays = {
        "a": VALUES,
        "f": np.asfortranarray(sample((5, 300, 7), "i2"), ">i2"),
        "é/s": np.array(3.5),
    }
    on_root(lambda: save(folder / "a.npz", **arrays))
    assert list(slabio.open(folder / "a.npz")) == list(arrays)
    for name, values in arrays.items():
        expected = values.astype(values.dtype.newbyteorder("="))
        assert_holds(
            slabio.load(folder / "a.npz", name, split=0 if values.ndim else None), expected
        )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_compressed_members_that_are_read_are_inflated(folder, monkeypatch, save):
    save(folder / "a.npz", a=VALUES, b=-VALUES)
    members, inflate = [], inflated.Inflated._blocks
    monkeypatch.setattr(
        inflated.Inflated, "_blocks", lambda file: members.append(file.path[-5:]) or inflate(file)
    )
    variable = pickle.loads(pickle.dumps(slabio.open(folder / "a.npz")["b"]))
    assert not members
    for row in range(3):
        assert_same(variable[row], -VALUES[row])
    assert members == ([] if save is np.savez else ["b.npy"])
    save(folder / "a.npz", b=VALUES)
    with pytest.raises(FileChangedError):
        variable[5]


@pytest.mark.parametrize("name", ["a.zarr.zip", "a.npz"])
def test_stored_members_are_fetched_by_range(tmp_path, web, name):
    values = sample((64, 2**13))
    if name == "a.npz":
        np.savez(tmp_path / name, u=-values, v=values)
    else:
        with zarr.storage.ZipStore(tmp_path / name, mode="w") as store:
            zarr.create_array(store, name="v", data=values, chunks=(1, 2**13), compressors=None)
    assert_holds(slabio.load(f"{web.url}/{name}", "v", select=(slice(40, 44),)), values[40:44])
    assert sum(web.sent) < values.nbytes / 4 and len(web.requests) <= 6


def test_compressed_archives_from_a_bucket(tmp_path, bucket):
    (path,) = write_months(tmp_path, (2,), **GZIP)
    np.savez_compressed(tmp_path / "a.npz", v=VALUES)
    zipped(tmp_path / "a.zip", zipfile.ZIP_DEFLATED)
    for name in "a.npz", "a.zip", os.path.basename(gzipped(path)):
        bucket.client().put(name, tmp_path / name)
    assert_holds(slabio.load(bucket.url("a.npz")), VALUES)
    assert_holds(slabio.load(bucket.url("a.zip"), format="zarr"), VALUES)
    assert_like_sources(bucket.url("m0.nc.gz"), path)


def test_a_refusal_is_not_taken_for_damage(tmp_path, web):
    np.savez(tmp_path / "a.npz", v=sample((2**16,)))
    web.fault = lambda key, wanted: None if wanted.startswith("bytes=0-") else 403
    with pytest.raises(PermissionError, match=r"a\.npz"):
        slabio.load(f"{web.url}/a.npz")


def test_archives_as_open_files(folder):
    np.savez_compressed(buffer := io.BytesIO(), v=VALUES)
    assert_same(slabio.open(buffer)["v"][...], VALUES)
    with open(zipped(folder / "a.zip"), "rb") as file:
        assert_same(slabio.open(file)["g/v"][...], VALUES)


def test_pickled_members_are_never_loaded(folder):
    np.savez_compressed(folder / "a.npz", a=VALUES, settings={"n": 1})
    with pytest.warns(UserWarning, match="'settings' is left out: .* pickled"):
        assert list(slabio.open(folder / "a.npz")) == ["a"]
    with pytest.raises(FormatError, match="pickled"):
        slabio.load(folder / "a.npz", "settings")


@pytest.mark.collective
@pytest.mark.parametrize("storage", [GZIP, {"format": "NETCDF3_CLASSIC"}], ids=["4", "3"])
def test_gzipped_netcdf(folder, storage):
    paths = on_root(lambda: write_months(folder, **storage))
    packed = on_root(lambda: list(map(gzipped, paths)))
    assert_like_sources(packed[0], paths[0])
    expected = slabio.load(paths, "T", concat="time", split=None).local
    assert_holds(slabio.load(folder / "m*.nc.gz", "T", concat="time"), expected)
    assert_holds(slabio.load(folder, "T", concat="time"), expected)
    on_root(lambda: shutil.copy(packed[0], folder / "download"))
    assert_holds(slabio.load(folder / "download", "T", split=1), expected[:2])
    assert_holds(slabio.load(packed[0], "T", format="netcdf", split=1), expected[:2])


def test_gzip_has_a_limit_and_a_checksum(folder):
    np.save(folder / "a.npy", np.zeros(2**18))
    path = folder / "a.npy.gz"
    gzipped(folder / "a.npy")
    with pytest.raises(FormatError, match=r"past the limit of 1,048,576 bytes.*max_inflated"):
        slabio.load(path, max_inflated="1MiB")
    assert_holds(slabio.load(path, max_inflated="3MiB"), np.zeros(2**18))
    data = path.read_bytes()
    for number, damaged in enumerate([data[:-20], data[:-8] + bytes(4) + data[-4:]]):
        (bad := folder / f"bad{number}.npy.gz").write_bytes(damaged)
        with pytest.raises(FormatError, match=f"bad{number}.npy.gz is damaged"):
            slabio.load(bad)


@pytest.mark.parametrize("name", ["../v.npy", "/v.npy", "a/../../v.npy", "..\\v.npy"])
@pytest.mark.parametrize("suffix", [".npz", ".zip"])
def test_no_name_leads_outside(folder, name, suffix):
    with zipfile.ZipFile(folder / f"a{suffix}", "w") as archive:
        archive.writestr(".zgroup", '{"zarr_format": 2}')
        archive.writestr(name, b"")
    with pytest.raises(FormatError, match="leads outside"):
        slabio.open(folder / f"a{suffix}")


def test_no_member_inflates_past_its_declared_size(folder):
    path = zipped(folder / "a.zip", zipfile.ZIP_DEFLATED, compressors=None)
    patch_directory(path, "g/v/c/0/0", 24, 59)
    with pytest.raises(FormatError, match="c/0/0 is damaged: it does not have the 59 bytes"):
        slabio.load(path)
    patch_directory(path, "g/v/c/0/0", 24, 2**31)
    with pytest.raises(FormatError, match="c/0/0 is damaged: it has 2147483648 bytes where"):
        slabio.load(path)
    archive = zipfile.ZipFile(path := folder / "a.npz", "w", zipfile.ZIP_DEFLATED)
    with archive, archive.open("v.npy", "w") as member:
        np.save(member, VALUES)
        member.write(bytes(2**20))
    with pytest.raises(FormatError, match="past the limit"):
        slabio.load(path, max_inflated=2**19)
    patch_directory(path, "v.npy", 24, 128 + VALUES.nbytes)
    with pytest.raises(FormatError, match=r"v\.npy is damaged: it does not have"):
        slabio.load(path)


def test_damaged_zip_files(folder):
    data = zipped(path := folder / "a.zip", compressors=None).read_bytes()
    path.write_bytes(data.replace(VALUES[3, :5].tobytes(), bytes(20)))
    with pytest.raises(FormatError, match="c/1/0 is damaged: its CRC"):
        slabio.load(path)
    path.write_bytes(data[:-30])
    with pytest.raises(FormatError, match="damaged or not a zip file"):
        slabio.load(path)
    for field, number, problem in [(42, 0, "share their bytes"), (20, 500, "reaches into")]:
        path.write_bytes(data)
        patch_directory(path, "g/v/c/0/1", field, number)
        with pytest.raises(FormatError, match=problem):
            slabio.load(path)
    with pytest.raises(FormatError, match="another method than deflate"):
        slabio.load(zipped(folder / "b.zip", zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("shards", [None, (3, 10)])
@pytest.mark.parametrize("misspelt", [b"g/v/c/9/0", b"g/w/c/1/0", b"g/v/c/0/0"])
def test_a_misspelt_directory_never_gives_fill_values(folder, shards, misspelt):
    data = zipped(path := folder / "a.zip", shards=shards).read_bytes()
    path.write_bytes(misspelt.join(data.rsplit(b"g/v/c/1/0", 1)))
    with pytest.raises(FormatError, match="has another name in its header"):
        slabio.load(path, "g/v")


@pytest.mark.parametrize("misspelt", [b"c/190", b"c/100", b"####5"])
def test_a_misspelt_remote_directory_is_found_with_few_requests(web, misspelt):
    values = np.where(np.arange(400) // 10 == 19, 0, 1).repeat(2)
    with zarr.storage.ZipStore(path := web.folder / "a.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(2,))
    assert_holds(slabio.load(url := f"{web.url}/a.zip"), values)
    path.write_bytes(misspelt.join(path.read_bytes().rsplit(b"c/150", 1)))
    with pytest.raises(FormatError, match="has another name in its header"):
        slabio.load(url, select=slice(300, 302))


@pytest.mark.collective
@pytest.mark.parametrize("order", "CF")
def test_all_of_a_stored_member_is_checked_by_its_crc(folder, order):
    def write():
        np.savez(folder / "a.npz", v=np.asarray(VALUES, order=order))
        zipped(folder / "a.zip", compressors=None, shards=(3, 10))
        for path in (folder / "a.npz", folder / "a.zip"):
            path.write_bytes(path.read_bytes().replace(VALUES[10, 7].tobytes(), bytes(4)))

    on_root(write)
    path = folder / "a.npz"
    for read in (
        lambda: slabio.load(path),
        lambda: slabio.load(path, split=1, dtype="f8"),
        lambda: slabio.convert(path, folder / "b.h5"),
        lambda: slabio.open(path)["v"][...],
        lambda: slabio.load(folder / "a.zip"),
    ):
        with pytest.raises(FormatError, match="its CRC does not match"):
            read()
    assert_holds(slabio.load(path, select=slice(2, 9)), VALUES[2:9])


@pytest.mark.parametrize(("stored", "name"), [("θ".encode(), "θ"), ("éü".encode("cp437"), "éü")])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_name_without_the_flag_for_utf_8(folder, save, stored, name):
    save(path := folder / "a.npz", QQ=VALUES)
    path.write_bytes(path.read_bytes().replace(b"QQ.npy", stored + b".npy"))
    assert_same(slabio.open(path)[name][...], VALUES)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["a.zip", "a.npz"])
def test_any_changed_byte_is_harmless_or_an_error(folder, name):
    if (path := folder / name).suffix == ".zip":
        zipped(path, zipfile.ZIP_DEFLATED)
    else:
        np.savez_compressed(path, **{"g/v": VALUES})
    data = path.read_bytes()
    for at in range(len(data)):
        (bad := folder / f"{at}{name}").write_bytes(
            data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :]
        )
        try:
            assert_holds(slabio.load(bad, "g/v"), VALUES)
        except (FormatError, KeyError) as error:
            assert bad.name in str(error)


@pytest.mark.parametrize("name", ["a.npz", "a.zarr.zip", "a.nc.gz"])
def test_archives_are_read_only(folder, name):
    with pytest.raises(ValueError, match="cannot be written"):
        slabio.save(VALUES, folder / name)
    before = snapshot(path := zipped(folder / "old.zip"))
    with pytest.raises(ValueError, match="cannot be written"):
        slabio.save({"w": VALUES}, path, mode="a")
    assert snapshot(path) == before
