import numpy as np
import pytest

from tests.support import assert_same

NEEDS = "Heat and PyTorch have an environment of their own; run .ci/heat"
ht = pytest.importorskip("heat", reason=NEEDS)
torch = pytest.importorskip("torch", reason=NEEDS)

TABLE = np.arange(35.0).reshape(7, 5) - 9.75


def assert_holds(array, expected, split):
    """A balanced Heat array whose blocks are those that Heat would cut from `expected`."""
    assert isinstance(array, ht.DNDarray)
    assert (array.shape, array.split) == (expected.shape, split)
    assert array.larray.dtype == array.dtype.torch_type()
    assert array.balanced
    assert_same(array.larray.numpy(), expected[(*array.comm.chunk(array.shape, split)[2], ...)])


def spread(values, split):
    """Unbalanced: rank 0 has one cell of the split axis, the last rank the rest."""
    values = np.asarray(values)
    if split is None or not values.ndim:
        return ht.array(values)
    comm = ht.MPI_WORLD
    blocks = np.split(values, [1] * (comm.size - 1), split)
    tensor = torch.from_numpy(blocks[comm.rank].copy())
    dtype = ht.canonical_heat_type(tensor.dtype)
    return ht.DNDarray(tensor, values.shape, dtype, split, ht.cpu, comm, None)
