"""Arrays that live on a GPU. Each test also runs on the CPU, so that the test itself is tested.

Run those for the GPU with ``.ci/heat -k cuda``.
"""

import os
import sys
import threading

import h5py
import numpy as np
import pytest

import slabio
import slabio.heat
from tests.heat.support import TABLE, ht, torch
from tests.support import ROOT, assert_same

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@on_each_device
@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".npy"])
def test_a_loaded_slab_goes_to_the_device_and_back(folder, device, suffix):
    slabio.save(TABLE, path := folder / f"a{suffix}", "v")
    array = slabio.load(path, "v", split=1)
    tensor = array.to_torch(device)
    assert (tensor.device.type, tensor.dtype) == (device, torch.float64)
    slabio.save(array.with_local(tensor * 2), folder / "twice.npy")
    assert_same(np.load(folder / "twice.npy"), TABLE * 2)


@on_each_device
def test_a_tensor_may_change_once_a_background_write_has_returned(folder, device):
    layout = slabio.Layout(TABLE.shape, dims=("y", "x"))
    tensor = torch.tensor(TABLE[layout.part], device=device)
    with slabio.Writer(folder / "run.h5", background=True) as out:
        for step in range(4):
            out.write({"v": layout.wrap(tensor), "step": torch.tensor(step, device=device)})
            tensor += 1
    checkpoint = slabio.save_async(layout.wrap(tensor), folder / "state.npy")
    tensor.zero_()
    checkpoint.wait()
    assert_same(np.load(folder / "state.npy"), TABLE + 4)
    with h5py.File(folder / "run.h5") as file:
        assert_same(file["v"][...], TABLE + np.arange(4.0)[:, None, None])
        assert file["step"][...].tolist() == [0, 1, 2, 3]


@on_each_device
@pytest.mark.parametrize("suffix", [".h5", ".nc", ".zarr", ".csv"])
def test_heat_saves_from_and_loads_to_the_device(folder, device, suffix):
    heat_device, path = {"cuda": "gpu"}.get(device, device), str(folder / f"a{suffix}")
    name = ["v"] if suffix in (".h5", ".nc") else []
    slabio.heat.save(ht.array(TABLE, split=0, device=heat_device), path, *name)
    assert_same(slabio.load(path).gather(), TABLE)
    loaded = slabio.heat.load(path, *name, dtype=ht.float64, split=1, device=heat_device)
    for array in (loaded, slabio.load(path, split=1).to_heat(heat_device)):
        assert (array.larray.device.type, array.device.device_type) == (device, heat_device)
        assert_same(array.larray.cpu().numpy(), slabio.load(path, split=1).local)


@needs_gpu
def test_a_cupy_array_on_cuda_is_saved(folder):
    cupy = pytest.importorskip("cupy")
    slabio.save(slabio.distribute(cupy.asarray(TABLE).T), folder / "a.npy")
    assert_same(np.load(folder / "a.npy"), TABLE.T)


@on_each_device
def test_dtensors_on_the_device_are_saved_whole(mpi, tmp_path, device):
    if slabio.world().size > 1:
        pytest.skip("this starts its own processes")
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    interface = "lo" if sys.platform == "linux" else "lo0"
    env = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *sys.path])),
    }
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    address = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ROOT / "tests/heat/dtensors_on_device.py"
    mpi(0, *launch, *address, script, device, env=env, cwd=tmp_path, timeout=240)
    with h5py.File(tmp_path / "model.h5") as file:
        assert set(file) == {"rows", "columns", "copies", "again"}
        for dataset in file.values():
            assert_same(dataset[...], np.arange(35.0).reshape(5, 7))


class Remote(torch.Tensor):
    """Like a CUDA tensor, this gives its values only as a copy, and only when that is asked for."""

    def numpy(self, *, force=False):
        assert force, "NumPy cannot see this memory"
        return self.cpu().numpy()

    def cpu(self):
        # Only the caller's thread has the CUDA stream that computed the values.
        assert threading.current_thread() is threading.main_thread()
        return self.as_subclass(torch.Tensor).clone()


def test_every_entry_copies_a_tensor_to_the_host_before_it_returns(folder):
    whole = torch.tensor(TABLE).as_subclass(Remote)
    layout, rows = slabio.Layout(TABLE.shape, dims=("y", "x")), TABLE[:, 0]
    spread = slabio.distribute(whole, dims=("y", "x"), coords={"y": whole[:, 0]})
    slabio.save_async({"a": spread, "b": whole}, folder / "state.h5").wait()
    with slabio.Writer(folder / "run.h5", static={"c": whole[0]}, background=True) as out:
        for _ in range(3):
            out.write({"v": layout.wrap(whole[layout.part]), "s": whole[0, 0]}, at=whole[0, 0])
            whole += 1
    with pytest.raises(TypeError, match="out must be a NumPy array"):
        layout.load(folder / "state.h5", "a", out=whole[layout.part])
    with h5py.File(folder / "state.h5") as state, h5py.File(folder / "run.h5") as run:
        for found, expected in (state["a"], TABLE), (state["b"], TABLE), (state["y"], rows):
            assert_same(found[...], expected)
        assert_same(run["v"][...], TABLE + np.arange(3.0)[:, None, None])


def test_a_slab_goes_to_any_device_and_one_without_values_is_not_saved(folder):
    array = slabio.distribute(TABLE)
    tensor = array.to_torch("meta")
    assert (tensor.is_meta, tensor.shape, tensor.dtype) == (True, array.local.shape, torch.float64)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        slabio.save(tensor, folder / "a.npy")
    assert not (folder / "a.npy").exists()


def test_the_result_of_an_asynchronous_collective_is_saved(folder):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    slabio.save(AsyncCollectiveTensor(torch.tensor(TABLE)), folder / "a.npy")
    assert_same(np.load(folder / "a.npy"), TABLE)
