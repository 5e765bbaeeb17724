import h5py
import numpy as np
import pytest

import slabio
from tests.heat.support import TABLE, torch
from tests.support import assert_same, sample

TYPES = [
    "?",
    "u1",
    "u2",
    "u4",
    "u8",
    "Q",
    "i1",
    "i2",
    "i4",
    "i8",
    "q",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
]
COMPLEX = (TABLE + 2j).astype("c8")
TENSORS = {
    "requires_grad": (lambda: torch.tensor(TABLE, requires_grad=True), TABLE),
    "in a graph": (lambda: torch.tensor(TABLE, requires_grad=True) * 2, TABLE * 2),
    "parameter": (lambda: torch.nn.Parameter(torch.tensor(TABLE)), TABLE),
    "transposed": (lambda: torch.tensor(TABLE).T, TABLE.T),
    "stepped": (lambda: torch.tensor(TABLE)[1::2, ::2], TABLE[1::2, ::2]),
    "expanded": (lambda: torch.tensor(TABLE[:1]).expand(4, 5), TABLE[[0] * 4]),
    "conjugated": (lambda: torch.tensor(COMPLEX).conj(), COMPLEX.conj()),
    "negated": (lambda: torch.tensor(COMPLEX).conj().imag, -COMPLEX.imag),
    "bfloat16": (lambda: torch.tensor(TABLE, requires_grad=True).bfloat16(), TABLE.astype("f4")),
    "float8": (lambda: torch.tensor([[0.5, -3]]).to(torch.float8_e4m3fn), np.float32([[0.5, -3]])),
    "complex32": (lambda: torch.tensor(COMPLEX).chalf().conj(), COMPLEX.conj()),
    "empty": (lambda: torch.zeros(0, 3), np.zeros((0, 3), "f4")),
}
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.param


@pytest.mark.parametrize("dtype", TYPES)
def test_to_torch_keeps_type_and_memory(dtype):
    array = slabio.from_local(sample((4, 3), dtype).astype(dtype))
    tensor = array.to_torch()
    assert tensor.data_ptr() == array.local.ctypes.data
    assert_same(tensor.numpy(), array.local)


@pytest.mark.parametrize("name", ["cpu", "cpu:0", torch.device("cpu", 0)], ids=repr)
def test_every_name_of_the_cpu_shares_memory(name):
    array = slabio.from_local(np.zeros(3))
    array.to_torch(name)[1] = 5
    assert array.local.tolist() == [0, 5, 0]


def test_to_torch_moves_to_the_device(device):
    array = slabio.distribute(TABLE)
    tensor = array.to_torch(0 if device == "cuda" else device)
    assert tensor.device.type == device
    assert_same(tensor.cpu().numpy(), array.local)
    assert array.to_torch("meta").is_meta


def test_read_only_memory_is_not_handed_out():
    block = np.zeros(3)
    block.flags.writeable = False
    slabio.from_local(block).to_torch()[0] = 1
    assert not block.any()


def test_from_local_takes_a_plain_tensor_without_a_copy():
    tensor = torch.tensor(TABLE, requires_grad=True)
    array = slabio.from_local(tensor)
    assert array.local.ctypes.data == tensor.data_ptr()
    assert array.with_local(tensor).local.ctypes.data == tensor.data_ptr()


def test_tensors_go_in_wherever_arrays_do(device, folder, comm):
    for name, (make, expected) in TENSORS.items():
        tensor, path = make().to(device), folder / f"{name}.h5"
        joined = slabio.from_local(tensor)
        assert joined.local.flags.c_contiguous
        slabio.save({"whole": tensor, "joined": joined, "cut": slabio.distribute(tensor, 1)}, path)
        with h5py.File(path) as file:
            assert_same(file["whole"][...], expected)
            assert_same(file["cut"][...], expected)
            assert_same(file["joined"][...], np.concatenate([expected] * comm.size))


def test_a_scalar_tensor_is_saved(folder):
    slabio.save(torch.tensor(1.5, requires_grad=True), folder / "loss.npy")
    assert_same(np.load(folder / "loss.npy"), np.float32(1.5))


def test_a_tensor_without_values_fails_on_every_rank(comm):
    with pytest.raises(NotImplementedError, match="meta"):
        slabio.from_local(torch.zeros(2, device="meta" if comm.rank == 0 else "cpu"))
