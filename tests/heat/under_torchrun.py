"""A PyTorch job that saves and loads with slabio; test_torchrun.py starts it in an empty folder."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import slabio
from slabio.parallel.comm import team_of
from tests.support import assert_holds, assert_same

WHOLE = np.arange(5 * 7.0).reshape(5, 7)


def stored(path, name):
    with h5py.File(path) as file:
        values = file[name][...]
    dist.barrier()
    return values


def a_group_is_a_communicator(group):
    large = np.random.default_rng(0).normal(size=(200, 300))
    block = torch.from_numpy(np.array_split(large, group.size(), axis=1)[group.rank()])
    array = slabio.from_local(block, 1, comm=group)
    assert_same(array.gather(), large)
    assert_holds(array.resplit(0), large)
    for path, options in (("a.nc", {"compression": "gzip"}), ("a.zarr", {}), ("a.npy", {})):
        slabio.save(array, path, "v", comm=group, **options)
        assert_holds(slabio.load(path, split=1, comm=group), large)
    assert_same(stored("a.nc", "v"), large)
    layout = slabio.Layout(large.shape, halo={0: 150}, periodic=0, comm=group)
    rows = np.arange(layout.part[0].start - 150, layout.part[0].stop + 150)
    assert_same(layout.load("a.npy"), large[rows % 200])


def an_error_reaches_every_rank(group):
    last = group.size() - 1
    with pytest.raises(ValueError, match=rf"out of its range \(on rank {last}\)"):
        array = slabio.from_local([300 * (group.rank() == last)], comm=group)
        slabio.save(array, "b.npy", dtype="i1")


def subgroups_work_side_by_side(group):
    halves = [dist.new_group(list(range(first, group.size(), 2))) for first in (0, 1)]
    path, mine = f"half{group.rank() % 2}.npy", halves[group.rank() % 2]
    slabio.save(slabio.from_local([group.rank()], comm=mine), path)
    assert np.load(path).tolist() == list(range(group.rank() % 2, group.size(), 2))


def a_duplicate_serves_another_thread(group):
    team = team_of(slabio.from_local([0], comm=group).comm)
    second = team.duplicate()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: [second.from_all(lambda: -team.rank) for _ in range(5)])
        ranks = list(range(team.size))
        assert [team.from_all(lambda: team.rank) for _ in range(5)] == [ranks] * 5
        assert other.result() == [[-rank for rank in ranks]] * 5
    second.free()


def dtensors_are_saved_whole(group):
    line, values = init_device_mesh("cpu", (group.size(),)), torch.from_numpy(WHOLE)
    tensors = {
        "rows": distribute_tensor(values, line, [Shard(0)]),
        "columns": distribute_tensor(values.clone().requires_grad_(), line, [Shard(1)]),
        "copies": distribute_tensor(values, line, [Replicate()]),
        "sum": DTensor.from_local(values * (group.rank() == 1), line, [Partial()]),
    }
    if group.size() == 4:
        square = DeviceMesh("cpu", [[0, 2], [1, 3]])
        for name, placements in {
            "grid": [Shard(0), Shard(1)],
            "nested": [Shard(1), Shard(1)],
            "hybrid": [Replicate(), Shard(0)],
        }.items():
            tensors[name] = distribute_tensor(values, square, placements)
    slabio.save({**tensors, "plain": WHOLE}, "model.h5", comm=group)
    for name, tensor in tensors.items():
        assert_same(stored("model.h5", name), WHOLE)
        assert_holds(slabio.from_local(tensor), WHOLE)
    slabio.save(tensors["rows"], "rows.nc", "v")
    assert_same(stored("rows.nc", "v"), WHOLE)
    array = slabio.from_local(tensors["rows"], dims=("y", "x"), coords={"y": range(5)})
    assert (array.split, array.coords["y"].values.tolist()) == (0, [0, 1, 2, 3, 4])
    assert not array.local.size or array.local.ctypes.data == tensors["rows"].to_local().data_ptr()
    with pytest.raises(ValueError, match="comm has 1"):
        slabio.from_local(tensors["rows"], comm=slabio.SELF)
    uneven = DTensor.from_local(
        values[: 1 + group.rank()], line, [Shard(0)], shape=(9, 7), stride=(7, 1)
    )
    with pytest.raises(ValueError, match="placements call for"):
        slabio.save(uneven, "uneven.npy")


def a_writer_takes_dtensors_in_the_background(group):
    line = init_device_mesh("cpu", (group.size(),))
    tensor = distribute_tensor(torch.from_numpy(WHOLE), line, [Shard(1)])
    with slabio.Writer("steps.h5", background=True, flush_every=2) as out:
        for step in range(5):
            out.write({"w": tensor + step, "loss": 1 / (1 + step)}, at=step)
        checkpoint = slabio.save_async(tensor, "checkpoint.h5", "w")
    checkpoint.wait()
    assert_same(stored("steps.h5", "w"), WHOLE + np.arange(5.0)[:, None, None])
    assert_same(stored("checkpoint.h5", "w"), WHOLE)


def a_missing_comm_is_refused(group):
    with pytest.raises(RuntimeError, match=r"comm=torch\.distributed\.group\.WORLD"):
        slabio.from_local([1])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("error", UserWarning)
    for check in (
        a_group_is_a_communicator,
        an_error_reaches_every_rank,
        subgroups_work_side_by_side,
        a_duplicate_serves_another_thread,
        dtensors_are_saved_whole,
        a_writer_takes_dtensors_in_the_background,
        a_missing_comm_is_refused,
    ):
        check(dist.group.WORLD)
    assert "mpi4py" not in sys.modules
    dist.destroy_process_group()
    print("passed")
