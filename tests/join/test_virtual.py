"""Virtual datasets whose sources are numbered, or missing."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import slabio
from tests.support import assert_holds, assert_same, on_root

FRAMES = np.arange(1.0, 25).reshape(6, 4)


def master(folder, places, dtype="f8"):
    layout = h5py.VirtualLayout(FRAMES.shape, dtype)
    for number, place in enumerate(places):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            layout[place] = h5py.VirtualSource(file.create_dataset("v", data=FRAMES[place]))
    with h5py.File(folder / "master.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    return folder / "master.h5"


@pytest.mark.collective
@pytest.mark.parametrize("loss", ["file", "dataset"])
@pytest.mark.parametrize(
    ("places", "dtype"),
    [
        ([np.s_[:4], np.s_[4:]], "f8"),
        ([np.s_[:4], np.s_[4:]], "f4"),
        ([np.s_[::2], np.s_[1::2]], "f8"),
        ([[0, 2, 3], [1, 4, 5]], "f8"),
    ],
    ids=["boxes", "converted", "interleaved", "irregular"],
)
def test_only_the_cells_of_a_missing_source_are_an_error(folder, places, dtype, loss):
    path, lost = on_root(lambda: master(folder, places, dtype)), folder / "1.h5"
    on_root(lost.unlink if loss == "file" else lambda: h5py.File(lost, "w").close())
    assert_holds(slabio.load(path, select=places[0]), FRAMES[places[0]].astype(dtype))
    for work in (
        lambda: slabio.load(path),
        lambda: slabio.open(path)["v"][5, 0],
        lambda: slabio.convert(path, folder / "copy.nc"),
        lambda: slabio.index(path, folder / "index.json"),
    ):
        with pytest.raises(FileNotFoundError, match=r"master\.h5.*lacks a source.*1\.h5"):
            work()


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_loss_shows_through_another_virtual_dataset(tmp_path, dtype):
    layout = h5py.VirtualLayout(FRAMES.shape, dtype)
    layout[:] = h5py.VirtualSource(master(tmp_path, [np.s_[:4], np.s_[4:]]), "v", FRAMES.shape)
    with h5py.File(tmp_path / "outer.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    (tmp_path / "1.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.h5"):
        slabio.load(tmp_path / "outer.h5")


def test_two_numbered_series_of_which_one_ends_early(tmp_path):
    properties = h5p.create(h5p.DATASET_CREATE)
    space = h5s.create_simple((0, 4), (h5s.UNLIMITED, 4))
    for start, side in ((0, "left"), (2, "right")):
        for number in range(3):
            with h5py.File(tmp_path / f"{side}{number}.h5", "w") as file:
                file["v"] = FRAMES[2 * number : 2 * number + 2, start : start + 2]
        space.select_hyperslab((0, start), (h5s.UNLIMITED, 1), (2, 1), (2, 2))
        properties.set_virtual(space, f"{side}%b.h5".encode(), b"v", h5s.create_simple((2, 2)))
    with h5py.File(path := tmp_path / "master.h5", "w") as file:
        h5d.create(file.id, b"v", h5t.NATIVE_DOUBLE, space, properties)
    assert_same(slabio.load(path).local, FRAMES)
    (tmp_path / "right2.h5").unlink()
    assert_same(slabio.open(path)["v"][:, :2], FRAMES[:, :2])
    with pytest.raises(FileNotFoundError, match=r"right2\.h5"):
        slabio.load(path)
