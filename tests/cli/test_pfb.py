"""``pfb check`` against a model of how the simulator reads, and ``pfb dist`` against its files."""

import errno
import itertools
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parflow.tools.io import read_pfb, write_pfb

import slabio
from slabio.cli import pfb
from slabio.cli.pfb import parse_dist
from slabio.engine.storage.output import OutputFile
from tests.counting import memory_cap
from tests.support import assert_same, snapshot


def as_parflow_reads(path, shape, topology):
    """The field that a run gets, or None if some rank would not get exactly its own cells."""
    data, words = Path(path).read_bytes(), Path(f"{path}.dist").read_text().split()
    field = np.full(shape, np.nan)
    cuts = [np.array_split(range(n), k) for n, k in zip(shape, topology[::-1], strict=True)]
    cuts[0] = [[0]] * topology[2] if shape[0] == 1 else cuts[0]
    for rank, own in enumerate(itertools.product(*cuts)):
        try:
            start = int(words[rank])
            start = start if rank else 64
            i, j, k, ni, nj, nk = struct.unpack_from(">6i", data, start if start >= 0 else 2**40)
            values = np.frombuffer(data, ">f8", ni * nj * nk, start + 36).reshape(nk, nj, ni)
        except (IndexError, ValueError, OverflowError, struct.error):
            return None
        spans = zip((k, j, i), (nk, nj, ni), own, strict=True)
        if any(n > len(cells) or [*range(at, at + n)] != [*cells] for at, n, cells in spans):
            return None
        field[k : k + nk, j : j + nj, i : i + ni] = values
    return field


topologies = st.tuples(*[st.integers(1, 3)] * 3)


@given(st.sampled_from([1, 3, 4]), topologies, st.none() | topologies, st.data())
def test_check_agrees_with_the_simulator(tmp_path, nz, written, run, draws):
    path, run = str(tmp_path / "a.pfb"), run or written
    values = np.arange(nz * 20.0).reshape(nz, 4, 5)
    Path(path).unlink(missing_ok=True)
    slabio.save(values, path, topology=written)
    words = Path(f"{path}.dist").read_text().split()
    others = st.sampled_from([*words, "64", "-1", "x", "1e3", "9" * 30]) | st.integers(0, 999)
    for at, word in draws.draw(st.lists(st.tuples(st.integers(0, len(words)), others), max_size=2)):
        words[at : at + 1] = [str(word)]
    Path(f"{path}.dist").write_text(draws.draw(st.sampled_from(["\n", "\r\n", " "])).join(words))
    verdict, is_right = pfb._verdict(path, run, None)
    is_read_rightly = np.array_equal(as_parflow_reads(path, values.shape, run), values)
    # ParFlow may get by with spare or shared copies of a 2-D field, or an overflowing first entry.
    is_by_luck = (nz == 1 and written[2] != run[2]) or len(words[0]) > 18
    assert is_right == is_read_rightly or (is_by_luck and not is_right), verdict


@given(st.binary() | st.text("0123456789+- \n\r\t\0.x_").map(str.encode), st.integers(1, 4))
@memory_cap()
def test_any_dist_gives_offsets_or_a_format_error(text, ranks):
    try:
        offsets = parse_dist(text, ranks)
    except slabio.FormatError as error:
        assert ".dist" in str(error) and str(error).isprintable()
    else:
        assert offsets == [int(word) for word in text.split()[:ranks]] and len(offsets) == ranks


@pytest.mark.parametrize(
    ("dist", "topology", "status", "message"),
    [
        ("0\n292\n", "1,2,1", 0, "a.pfb: right for 1,2,1"),
        ("0\n292\n520\n", "1,2,1", 0, "right"),
        ("0\n292\n", "2,1,1", 1, "owns x=0:3,y=0:4,z=0:2 but would read x=0:6,y=0:2,z=0:2"),
        ("0\n292\n", "2,2,1", 1, "cut for 1,2,1, so it has 2 subgrids"),
        ("0\n292\n", "7,1,1", 1, "6 cells along x cannot be cut in 7"),
        ("0\n228\n", "1,2,1", 1, "sends rank 1 to byte 228, where no subgrid starts"),
        ("0\n", "1,2,1", 1, "1 offset for 2 ranks"),
        ("0\n\x1b[1m\n", "1,2,1", 1, r"entry 2 of its .dist is '\x1b[1m'"),
        (None, "1,2,1", 1, "no .dist file"),
    ],
)
def test_check_says_what_is_wrong(cli, dist, topology, status, message):
    write_pfb("a.pfb", np.ones((2, 4, 6)), p=1, q=2, r=1, dist=False)
    if dist is not None:
        Path("a.pfb.dist").write_text(dist)
    assert message in cli("pfb check a.pfb --topology", topology, status=status).out


def test_a_damaged_file_fails_and_an_absent_one_is_an_error(cli):
    slabio.save(np.ones((2, 2)), "a.pfb")
    Path("b.pfb").write_bytes(Path("a.pfb").read_bytes()[:-8])
    out = cli("pfb check '*.pfb' --topology 1,1,1", status=1).out
    assert "a.pfb: right" in out and "b.pfb: wrong for 1,1,1: it is cut short" in out
    assert "c.pfb: No such file" in cli("pfb check c.pfb --topology 1,1,1", status=2).err
    assert "not a .pfb" in cli("pfb check a.pfb.dist --topology 1,1,1", status=2).err


@pytest.mark.parametrize("nz", [1, 5])
def test_dist_keeps_values_origin_and_spacing(cli, nz):
    values = np.random.default_rng(0).normal(size=(nz, 4, 7))
    write_pfb("a.pfb", values, x=0.1, y=-2e5, z=3, dx=0.3, dy=0, dz=1e-3, dist=False)
    before = Path("a.pfb").read_bytes()
    assert "rewritten" in cli("pfb dist a.pfb --topology 3,2,2").out
    assert Path("a.pfb").read_bytes()[:60] == before[:60]
    assert_same(as_parflow_reads("a.pfb", values.shape, (3, 2, 2)), values)
    inode = Path("a.pfb").stat().st_ino
    assert "already right" in cli("pfb dist a.pfb --topology 3,2,2").out
    assert Path("a.pfb").stat().st_ino == inode
    cli("pfb dist a.pfb --topology 1,1,1")
    assert_same(read_pfb("a.pfb"), values)


def test_faces(cli):
    values = np.arange(2 * 3 * 8.0).reshape(2, 3, 8)
    slabio.save(values, "flux.pfb")
    cli("pfb dist flux.pfb --topology 3,1,1 --faces x")
    data, starts = Path("flux.pfb").read_bytes(), Path("flux.pfb.dist").read_text().split()
    for start, (first, n) in zip(
        [64, *map(int, starts[1:])], [(0, 4), (3, 3), (5, 3)], strict=True
    ):
        assert struct.unpack_from(">6i", data, start) == (first, 0, 0, n, 3, 2)
        stored = np.frombuffer(data, ">f8", 6 * n, start + 36).reshape(2, 3, n)
        np.testing.assert_array_equal(stored, values[..., first : first + n])
    assert "on x faces" in cli("pfb check flux.pfb --topology 3,1,1").out
    cli("pfb check flux.pfb --topology 3,1,1 --faces none", status=1)


def test_dist_vets_all_files_before_it_touches_one(cli):
    slabio.save(np.ones((4, 4)), "a.pfb")
    slabio.save(np.ones((4, 2)), "b.pfb")
    Path("link.pfb").symlink_to("a.pfb")
    before = snapshot(".")
    assert "'x', 'y', 'z', 'none'" in cli("pfb dist a.pfb --topology 1,1,1 --faces w", status=2).err
    assert "cannot be cut in 3" in cli("pfb dist a.pfb b.pfb --topology 3,1,1", status=2).err
    assert "is a link" in cli("pfb dist b.pfb link.pfb --topology 2,1,1", status=2).err
    assert snapshot(".") == before


@pytest.mark.parametrize(("run", "topology"), [("run-2x2x1", "2,2,1"), ("run-1x1x2", "1,1,2")])
def test_there_and_back_gives_the_simulators_bytes(cli, data, run, topology):
    originals = sorted((data / "parflow" / run).glob("*.pfb*"))
    for path in originals:
        shutil.copyfile(path, path.name)
    cli("pfb check '*.pfb' --topology", topology)
    if run == "run-1x1x2":
        before, name = snapshot("."), "LW.out.top_zindex.pfb"
        assert f"{name} holds copies" in cli("pfb dist '*.pfb' --topology 4,3,3", status=2).err
        assert snapshot(".") == before
        cli(f"convert {name} {name} --overwrite --topology 4,3,3")
    cli("pfb dist '*.pfb' --topology 4,3,3")
    assert "right for" not in cli("pfb check '*.pfb' --topology", topology, status=1).out
    cli("pfb dist '*.pfb' --topology", topology)
    changed = [p.name for p in originals if p.read_bytes() != Path(p.name).read_bytes()]
    assert changed == ["LW.out.top_zindex.pfb"] * (run == "run-1x1x2")


def test_dist_keeps_nan_apart_from_inactive_cells(cli):
    values = np.array([[[np.nan, np.finfo("f4").min, -9999, 1]]])
    write_pfb("a.pfb", values)
    cli("pfb dist a.pfb --topology 2,1,1")
    assert read_pfb("a.pfb").tobytes() == values.tobytes()


def test_a_dist_that_fails_half_way_leaves_both_files(cli, monkeypatch):
    write_pfb("a.pfb", np.ones((2, 4, 6)), p=1, q=2, r=1)
    before, write = snapshot("."), OutputFile._write

    def run_full(file, view, offset):
        write(file, view, offset)
        if offset + len(view) > 300:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(OutputFile, "_write", run_full)
    assert "No space left" in cli("pfb dist a.pfb --topology 3,1,1", status=2).err
    assert snapshot(".") == before
