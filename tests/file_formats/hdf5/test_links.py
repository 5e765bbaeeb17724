"""Virtual datasets and external links: values that lie in other files."""

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.composite import Composite
from slabio.file_formats.hdf5 import FORMAT
from slabio.file_formats.hdf5.sources import LibraryDataset
from tests.support import assert_holds, on_root, sample

FRAMES = sample((12, 40, 50), "u4")


def detector(folder, *, linked=False):
    """A master file with three files of frames. If `linked`, it maps its own external links."""
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    with h5py.File(folder / "master.h5", "w") as master:
        for number, frames in enumerate(np.split(FRAMES, 3)):
            name = f"frames{number}%.h5", "data"
            with h5py.File(folder / name[0], "w") as file:
                file.create_dataset("data", data=frames, chunks=(1, 40, 50), compression="gzip")
            if linked:
                master[f"links/{number}"] = h5py.ExternalLink(*name)
                name = ".", f"links/{number}"
            source = h5py.VirtualSource(name[0].replace("%", "%%"), name[1], frames.shape)
            layout[4 * number : 4 * number + 4] = source
        master.create_virtual_dataset("data", layout, fillvalue=7)
    return folder / "master.h5"


@pytest.mark.collective
@pytest.mark.parametrize("linked", [False, True])
def test_the_engine_reads_the_frames_of_a_master_file(folder, linked, monkeypatch):
    path = on_root(lambda: detector(folder, linked=linked))
    assert isinstance(FORMAT.inspect(str(path), "data", {}).variables["data"], Composite)
    monkeypatch.delattr(LibraryDataset, "read")
    for split in range(3):
        assert_holds(slabio.load(path, "data", split=split), FRAMES)
    assert_holds(slabio.load(path, "data", select=([9, 1, 9], 3)), FRAMES[[9, 1, 9], 3])


def test_a_changed_source_is_noticed(folder):
    opened = slabio.open(path := detector(folder))
    slabio.save(np.zeros((4, 40, 50), "u4"), folder / "frames1%.h5", "data")
    with pytest.raises(OSError, match=r"frames1%\.h5 has changed"):
        opened["data"].load()
    assert not slabio.load(path, "data").local[4:8].any()


def test_a_dangling_external_link_is_named_until_its_file_exists(folder):
    with h5py.File(path := folder / "a.h5", "w") as file:
        file["v"], file["link"] = [1], h5py.ExternalLink("other.h5", "/g")
    with pytest.warns(UserWarning, match=r"a\.h5: link is left out.* /g in other\.h5"):
        assert list(slabio.open(path)) == ["v"]
    with pytest.warns(UserWarning, match=r"other\.h5"), pytest.raises(KeyError):
        slabio.load(path, "link/w")
    array = slabio.from_local(np.arange(2), dims=["x"], coords={"x": [5, 6]})
    slabio.save(array, folder / "other.h5", "g/w")
    assert slabio.open(path)["link/w"].load().local.tolist() == [0, 1]


def test_a_virtual_dataset_that_is_its_own_source(folder):
    layout = h5py.VirtualLayout((2,), "i4")
    layout[:] = h5py.VirtualSource(".", "v", (2,))
    with h5py.File(path := folder / "a.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with pytest.raises(slabio.FormatError, match="its own source"):
        slabio.load(path, "v")


@pytest.mark.parametrize("select", [slice(0, 4), slice(3, None, -1), [0, 3]])
def test_gaps_are_filled_where_overlapping_mappings_add_up_to_the_read(tmp_path, select):
    layout = h5py.VirtualLayout((6,), "i2")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        source = h5py.VirtualSource(file.create_dataset("part", data=np.full(3, 5, "i2")))
        layout[:1], layout[:3] = source[:1], source
        file.create_virtual_dataset("v", layout, fillvalue=-3)
    found = slabio.load(path, "v", select=(select,), decode=False).local
    assert found.tolist() == np.array([5, 5, 5, -3, -3, -3])[select].tolist()
