import sys

import numpy as np
import pytest

import slabio.heat

CALLS = {
    "install": (),
    "load": ("a.h5", "v"),
    "load_csv": ("a.csv",),
    "load_csv_from_folder": (".",),
    "load_hdf5": ("a.h5", "v"),
    "load_multiple_hdf5": (".", "v"),
    "load_netcdf": ("a.nc", "v"),
    "load_npy_from_path": (".",),
    "load_zarr": ("a.zarr",),
    "save": (None, "a.h5", "v"),
    "save_csv": (None, "a.csv"),
    "save_hdf5": (None, "a.h5", "v"),
    "save_netcdf": (None, "a.nc", "v"),
    "save_zarr": (None, "a.zarr"),
}


@pytest.fixture(autouse=True)
def missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "heat", None)
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize("name", CALLS)
def test_calls_give_the_install_command(name):
    with pytest.raises(ImportError, match=r'pip install "slabio\[heat\]"'):
        getattr(slabio.heat, name)(*CALLS[name])


def test_conversions_give_the_install_command():
    array = slabio.from_local(np.zeros(2))
    with pytest.raises(ImportError, match=r'pip install "slabio\[heat\]"'):
        array.to_heat()
    with pytest.raises(ImportError, match="pip install torch"):
        array.to_torch()


def test_import_loads_neither_heat_nor_mpi(mpi, comm):
    if comm.size > 1:
        pytest.skip("one process is enough")
    code = "import sys, slabio.heat; print({'heat', 'torch', 'mpi4py', 'h5py'} & set(sys.modules))"
    assert mpi(0, "-c", code).stdout.strip() == "set()"
