import doctest
import inspect
import re

import h5py
import numpy as np
import pytest
from mpi4py import MPI

import slabio
import slabio.heat as sh
from slabio.parallel.mpi import MpiComm
from tests.heat.support import TABLE, assert_holds, ht, spread
from tests.support import ROOT, assert_same, on_root

NAMES = [name for name in sh.__all__ if name != "install"]
OWNERS = (ht, ht.core, ht.io, ht.DNDarray)


@pytest.fixture
def restored(monkeypatch):
    """Heat gets its own functions back after the test."""
    for owner in OWNERS:
        for name in set(NAMES) & set(dir(owner)):
            monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.fixture
def one_process(comm, tmp_path, monkeypatch, restored):
    if comm.size > 1:
        pytest.skip("the examples are written for one process")
    monkeypatch.chdir(tmp_path)


def test_no_function_is_missing():
    own = {
        name
        for name, value in vars(ht.io).items()
        if inspect.isfunction(value) and value.__module__ == ht.io.__name__ and name[0] != "_"
    }
    assert own == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_heats(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert described(sh) == described(ht.io)


def test_helpers_agree_with_heat():
    for name in (name for name in NAMES if name.startswith("supports")):
        assert getattr(sh, name)() is getattr(ht.io, name)() is True
    ends = [None, -20, -3, 0, 4, 20]
    for s in (slice(a, b, step) for a in ends for b in ends for step in (None, 3, -2)):
        assert sh.size_from_slice(10, s) == ht.io.size_from_slice(10, s)


def test_install_replaces_functions_and_methods(restored, folder):
    sh.install()
    sh.install()
    for name in NAMES:
        assert getattr(ht.io, name) is getattr(sh, name)
    for name in ht.io.__all__:
        assert getattr(ht, name) is getattr(ht.core, name) is getattr(sh, name)
    array = spread(TABLE, 0)
    # Heat's own methods refuse a Path.
    array.save(folder / "a.h5", "v")
    array.save_hdf5(folder / "b.h5", dataset="v")
    array.save_netcdf(folder / "c.nc", "v", dimension_names=["y", "x"])
    for name in ("a.h5", "b.h5", "c.nc"):
        with h5py.File(folder / name) as file:
            assert_same(file["v"][...], TABLE)


@pytest.mark.parametrize("name", sh.__all__)
def test_docstring_examples(name, one_process):
    scope = {"slabio": slabio, "np": np}
    (example,) = doctest.DocTestFinder().find(getattr(sh, name), globs=scope)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_manual_page(one_process):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/heat.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("split", [None, 0, 1])
def test_to_heat_neither_copies_nor_communicates(split, monkeypatch):
    array = slabio.distribute(TABLE, split)
    with monkeypatch.context() as patch:
        patch.setattr(MpiComm, "_team", property(lambda _: pytest.fail("communicated")))
        result = array.to_heat()
    assert result.larray.data_ptr() == array.local.ctypes.data
    assert result.comm is ht.MPI_WORLD
    assert result.device is ht.cpu
    assert_holds(result, TABLE, split)
    assert_same((result + ht.ones_like(result)).numpy(), TABLE + 1)


def test_to_heat_tells_heat_of_uneven_slabs(comm):
    result = slabio.distribute(TABLE).redistribute([0] * (comm.size - 1) + [7]).to_heat()
    assert result.balanced == (comm.size == 1)
    result.balance_()
    assert_holds(result, TABLE, 0)


def test_to_heat_of_a_process_grid():
    assert_holds(slabio.distribute(TABLE, (1, 0)).to_heat(), TABLE, 1)


def test_to_heat_keeps_the_ranks(comm):
    assert slabio.distribute(TABLE, comm=slabio.SELF).to_heat().comm.size == 1
    half = MPI.COMM_WORLD.Split(comm.rank % 2)
    result = slabio.distribute(TABLE, comm=half).to_heat()
    assert result.comm.handle == half
    assert result.sum().item() == TABLE.sum()
    half.Free()


def test_to_heat_widens_or_refuses_the_types_that_heat_lacks():
    for stored, held in (("u2", "i4"), ("u4", "i8"), ("u8", "i8")):
        values = np.array([0, 1, 65535], stored)
        assert_holds(slabio.distribute(values).to_heat(), values.astype(held), 0)
    with pytest.raises(ValueError, match="out of its range"):
        slabio.distribute(np.array([0, 0, 2**63], "u8")).to_heat()
    with pytest.raises(TypeError, match="Heat has no type"):
        slabio.distribute(np.array(["a"])).to_heat()


def test_the_device_is_honoured(folder, monkeypatch):
    """PyTorch's device without memory stands in for a GPU."""
    meta = ht.Device("meta", 0, "meta")
    slabio.save(TABLE, folder / "a.h5", "v")
    assert slabio.distribute(TABLE).to_heat(meta).larray.is_meta
    result = sh.load(folder / "a.h5", "v", device=meta)
    assert result.device is meta and result.larray.is_meta
    ht.use_device(meta)
    try:
        assert sh.load(folder / "a.h5", "v").larray.is_meta
    finally:
        ht.use_device(ht.cpu)


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.csv", "a.zarr"])
def test_groups_of_ranks_work_apart(name, folder, comm):
    colour = comm.rank % 2
    half = ht.MPICommunication(MPI.COMM_WORLD.Split(colour))
    path, names = folder / f"{colour}{name}", ["v"] * name.endswith((".h5", ".nc"))
    values = (TABLE + colour).astype("f4")
    sh.save(ht.array(values, split=0, comm=half), path, *names)
    result = sh.load(path, *names, split=1, comm=half)
    assert result.comm is half
    assert_holds(result, values, 1)
    ht.use_comm(half)
    try:
        assert sh.load(path, *names).comm is half
    finally:
        ht.use_comm(ht.MPI_WORLD)
    on_root(lambda: None)
    half.handle.Free()
