"""Single PFB and PFSB files: real ones, odd layouts and damage."""

import itertools
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from tests.counting import memory_cap
from tests.file_formats.pfb.support import (
    GRID,
    expected,
    pack,
    pack_sparse,
    renew,
    sha256,
    unpack,
    write,
)
from tests.support import assert_holds, assert_same, orthogonal, sample


@pytest.mark.collective
def test_every_real_file(data):
    known = expected(data)
    paths = {str(p.relative_to(data / "parflow")): p for p in data.glob("parflow/*/*.pf*b")}
    good = [name for name in paths if not name.startswith("inconsistent")]
    assert len(good) > 60
    for number, name in enumerate(good):
        array = slabio.load(paths[name], split=number % 3, decode=False)
        assert (list(array.shape), array.dims) == (known[name]["shape"], ("z", "y", "x"))
        assert sha256(array.gather()) == known[name]["sha256"], name


@pytest.mark.collective
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("header-nz8-one-layer-stored", "leave 700 of 800 cells uncovered"),
        ("subgrid-past-header", "46 x 63 x 33 .* outside the header's grid of 45 x 63 x 33"),
    ],
)
def test_real_inconsistent_files(data, name, message):
    with pytest.raises(slabio.FormatError, match=f"{name}.*{message}"):
        slabio.load(data / f"parflow/inconsistent/{name}.pfb")


def test_sparse_selections_agree_with_pftools(data):
    from parflow.tools.io import read_pfsb

    (path,) = data.glob("parflow/single/*.pfsb")
    select = ([7, 2, 2, 4], slice(None, None, -2), slice(3, 17, 3))
    values = orthogonal(read_pfsb(path), select)
    assert values.any()
    assert_holds(slabio.load(path, select=select), values)


@pytest.mark.parametrize(
    ("select", "origin", "spacing"),
    [
        ({}, (10, 20, 30), (2, 4, 0.5)),
        ({"x": slice(2, 5), "z": slice(1, None)}, (14, 20, 30.5), (2, 4, 0.5)),
        ({"y": slice(1, None, 2)}, (10, 22, 30), (2, 8, 0.5)),
        ({"z": 2}, (10, 20, 31), (2, 4, 0.5)),
    ],
)
@pytest.mark.parametrize("suffix", [".h5", ".nc"])
def test_origin_and_spacing_follow_selections_and_round_trips(
    folder, select, origin, spacing, suffix
):
    write(folder / "a.pfb", sample((4, 5, 6)))
    array = slabio.load(folder / "a.pfb", select=select)
    assert (array.attrs["origin"], array.attrs["spacing"]) == (origin, spacing)
    slabio.save(array, folder / f"b{suffix}", "v")
    slabio.save(slabio.load(folder / f"b{suffix}"), folder / "c.pfb")
    header = struct.unpack_from(">3d3i3d", (folder / "c.pfb").read_bytes())
    assert (header[:3], header[6:]) == (origin, spacing)
    back = slabio.load(folder / "c.pfb")
    for dim, n, start, step in zip("xyz", (6, 5, 4), *GRID.values(), strict=True):
        centres = (start + (np.arange(n) + 0.5) * step)[select.get(dim, ...)]
        assert_same(array.coords[dim].values, centres)
        assert_same(back.coords[dim].values, np.atleast_1d(centres))


def test_an_uneven_selection_has_no_spacing(folder):
    write(folder / "a.pfb", sample((4, 5, 6)))
    array = slabio.load(folder / "a.pfb", select={"x": [0, 1, 4]})
    assert "spacing" not in array.attrs
    with pytest.raises(ValueError, match="pass origin= and spacing="):
        slabio.save(array, folder / "b.pfb")
    slabio.save(array, folder / "b.pfb", **GRID)
    assert slabio.load(folder / "b.pfb").attrs == GRID


@st.composite
def layouts(draw, overlapping=True):
    """Blocks that cover a grid, in any order, some empty, and perhaps others on top."""
    shape = draw(st.tuples(*[st.integers(1, 5)] * 3))
    cuts = [sorted([0, n, *draw(st.lists(st.integers(0, n), max_size=1))]) for n in shape]
    boxes = list(itertools.product(*map(itertools.pairwise, cuts)))
    spans = [st.tuples(st.integers(0, n), st.integers(0, n)).map(sorted) for n in shape]
    boxes += draw(st.lists(st.tuples(*spans), max_size=3 * overlapping))
    return shape, [
        (tuple(a for a, _ in box), sample([b - a for a, b in box], seed=number))
        for number, box in enumerate(draw(st.permutations(boxes)))
    ]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("pfb")


@given(layouts())
def test_any_layout_and_the_last_subgrid_wins(scratch, layout):
    renew(scratch / "a.pfb", data := pack(*layout))
    variable = slabio.open(scratch / "a.pfb")["data"]
    assert_same(variable[...], unpack(data))
    assert_same(variable[-1, ::-2, 1:], unpack(data)[-1, ::-2, 1:])


WORDS = st.sampled_from([-(2**31), -1, 2**31 - 1, 2**20]) | st.integers(0, 7)


@pytest.mark.parametrize("sparse", [False, True])
@given(
    layout=layouts(overlapping=False),
    changes=st.lists(st.tuples(st.integers(6, 30) | st.integers(0, 999), WORDS), max_size=2),
    resize=st.sampled_from([0, 0, 0, -1, -8, -36, 1, 36]),
)
@memory_cap()
def test_fuzzed_files_give_right_data_or_a_format_error(scratch, sparse, layout, changes, resize):
    path = scratch / ("b.pfsb" if sparse else "b.pfb")
    data = bytearray((pack_sparse if sparse else pack)(*layout))
    for word, value in changes:
        struct.pack_into(">i", data, 4 * (word % (len(data) // 4)), value)
    renew(path, data := data[:resize] if resize < 0 else data + bytes(resize))
    try:
        variable = slabio.open(path)["data"]
        values = variable[:9, :9, :9]
    except slabio.FormatError:
        assert changes or resize
    else:
        assert_same(values, unpack(data, sparse)[:9, :9, :9])


CELL = np.ones((1, 1, 1))
GOOD = pack((1, 1, 2), [((0, 0, 0), CELL), ((0, 0, 1), CELL)])
SPARSE = pack_sparse((1, 1, 2), [((0, 0, 0), CELL), ((0, 0, 1), CELL)])
DAMAGED = {
    "it has 0 bytes": b"",
    "subgrid 2 of 2 should start at byte 108": GOOD[:120],
    "need 152 bytes, but it has 151": GOOD[:-1],
    "3 bytes are left": GOOD + b"abc",
    "not a ParFlow file": b"\xff" * 200,
    "the limit is 4194304": GOOD[:60] + struct.pack(">i", 2**31 - 1) + GOOD[64:],
    "leave 999999999999999 of": pack((10**5,) * 3, [((0, 0, 0), CELL)]),
    "hold only 250 of": pack((250,) * 3, [((n, n, n), CELL) for n in range(250)]),
}
DAMAGED_SPARSE = {
    "leave 999999999999999 of": pack_sparse((10**5,) * 3, [((0, 0, 0), CELL)]),
    "1 cells, but 2 records": SPARSE[:100] + struct.pack(">i", 2) + SPARSE[104:],
    "outside its subgrid's 0 to 0": SPARSE[:104] + struct.pack(">i", 1) + SPARSE[108:],
}


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pfb", m) for m in DAMAGED] + [("a.pfsb", m) for m in DAMAGED_SPARSE],
)
def test_damage_is_named_before_memory_is_spent(folder, name, message):
    (folder / name).write_bytes((DAMAGED if name == "a.pfb" else DAMAGED_SPARSE)[message])
    slabio.formats()
    tracemalloc.start()
    try:
        with pytest.raises(slabio.FormatError, match=f"{name}.*{message}"):
            slabio.load(folder / name)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
