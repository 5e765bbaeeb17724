"""What happens to files in ordinary use."""

import ctypes
import errno
import fcntl
import os
import resource
import stat
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.native import kernels
from tests.faults.children import Child, in_child
from tests.faults.scenes import SCENES, Scene
from tests.support import SOAK, assert_same

SUFFIXES = [".h5", ".nc", ".zarr", ".npy", ".pfb", ".csv"]
each_format = pytest.mark.parametrize("suffix", SUFFIXES)
each_appendable = pytest.mark.parametrize("suffix", SUFFIXES[:3])
WRITES = [(kind, call) for kind, call in SCENES if call in ("replace", "append", "region")]
NOBODY = 65534


def field(suffix, value=0, width=4):
    shape = (3, width) if suffix == ".csv" else (2, 3, width)
    return np.arange(np.prod(shape)).reshape(shape) + 0.5 + value


def holds(path, expected):
    assert_same(slabio.load(path).local, expected)


def rehearsed(folder, scenes, **options):
    """Scenes that have run once, so that a child with fewer rights has nothing to import."""
    built = [Scene(*scene, folder / "-".join(scene), **options).build() for scene in scenes]
    for scene in built:
        scene.run()
        scene.version()
        scene.reset()
    return built


def assert_untouched(scene):
    assert scene.files() == scene.pristine_files() and not scene.hidden(), scene


@each_format
def test_the_target_is_the_source(folder, suffix):
    slabio.save(values := field(suffix), path := folder / f"a{suffix}", "v")
    slabio.convert(path, path, select=slice(1, None))
    holds(path, values[1:])


@each_appendable
def test_an_update_reads_its_own_target(folder, suffix):
    slabio.save(values := field(suffix), path := folder / f"a{suffix}", "v", append="dim_0")
    (link := folder / f"link{suffix}").symlink_to(path)
    if suffix == ".zarr":  # A store keeps its old chunks until the commit.
        slabio.convert(link, path, "v", append="dim_0")
        values = np.concatenate([values, values])
    else:
        with pytest.raises(ValueError, match="cannot be updated while it is read"):
            slabio.convert(link, path, "v", append="dim_0")
    slabio.save(slabio.load(path), path, append="dim_0")
    holds(path, np.concatenate([values, values]))


@each_format
def test_a_link_is_followed_and_stays(folder, suffix):
    (folder / "real").mkdir()
    link, target = folder / f"link{suffix}", folder / "real" / f"a{suffix}"
    link.symlink_to(f"real/a{suffix}")
    for value in (0, 1):  # The first save finds it dangling.
        slabio.save(field(suffix, value), link, "v")
        assert link.is_symlink()
        holds(target, field(suffix, value))
    (loop := folder / f"loop{suffix}").symlink_to(loop.name)
    with pytest.raises((ValueError, OSError), match="loop"):
        slabio.save(field(suffix), loop)


@each_format
def test_permissions_are_kept_and_a_private_file_stays_private(folder, suffix):
    slabio.save(field(suffix), path := folder / f"a{suffix}", "v")
    np.save(folder / "source.npy", field(suffix, 1))
    path.chmod(mode := 0o700 if path.is_dir() else 0o600)
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    owner, seen = (path.stat().st_uid, path.stat().st_gid), set()

    def look(*_):
        seen.update(stat.S_IMODE(work.stat().st_mode) for work in folder.glob(".*.slabio/work-*"))

    slabio.convert(folder / "source.npy", path, mode="w", progress=look)
    assert seen == {0o700}
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid) == (
        mode,
        *owner,
    )


ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def acl(user, rights):
    """Rights for the owner and one named user, and none for the group and for others."""
    entries = [(1, 7, -1), (2, rights, user), (4, 0, -1), (16, rights, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def give(path, name, value):
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError):
        pytest.skip("this needs a file system with ACLs and extended attributes")


@each_format
def test_a_replaced_file_keeps_its_acl_and_extended_attributes(folder, suffix):
    slabio.save(field(suffix), path := folder / f"a{suffix}", "v")
    slabio.save(field(suffix), plain := folder / f"b{suffix}", "v")
    give(path, ACL, acl(4242, 5))
    give(path, "user.origin", b"run 7")
    give(folder, DEFAULT_ACL, acl(4343, 7))
    mode = plain.stat().st_mode
    for target in (path, plain):
        slabio.save(field(suffix, 1), target, "v")
    holds(path, field(suffix, 1))
    assert (os.getxattr(path, ACL), os.getxattr(path, "user.origin")) == (acl(4242, 5), b"run 7")
    assert ACL not in os.listxattr(plain) and plain.stat().st_mode == mode


def test_the_arrays_of_a_replaced_store_keep_and_inherit_acls(folder):
    slabio.save({"closed": np.ones(2)}, path := folder / "a.zarr")
    give(path / "closed", ACL, acl(4242, 5))
    give(path, DEFAULT_ACL, acl(4343, 5))
    slabio.save({"closed": np.zeros(2), "new": np.zeros(2)}, path)
    assert os.getxattr(path / "closed", ACL) == acl(4242, 5)
    assert os.getxattr(path, DEFAULT_ACL) == os.getxattr(path / "new", ACL) == acl(4343, 5)


def test_a_group_that_cannot_be_kept_hands_its_rights_to_no_other(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if os.geteuid():
        pytest.skip("only root can give a file to a foreign group")
    slabio.save(np.ones(2), path := folder / "a.npy")
    os.chown(path, -1, NOBODY)
    path.chmod(0o660)
    monkeypatch.setattr(os, "chown", refuse)
    slabio.save(np.ones(2), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@each_format
def test_awkward_names(folder, suffix):
    (home := folder / "run [1] é*").mkdir()
    for name in ("a b", "été 雪", "x[0]", "what?", "-n", "a:b", "100%", ".dot", "n" * 245):
        slabio.save(field(suffix), path := home / f"{name}{suffix}", "v")
        slabio.save(field(suffix, 1), path, "v")
        holds(path, field(suffix, 1))


def test_a_file_that_another_process_holds_open(folder, monkeypatch):
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0.05")
    slabio.save(np.zeros(2), path := folder / "a.h5", "v", append="t")
    code = (
        "import h5py, sys; f = h5py.File(*sys.argv[1:]); print(); input(); print(f['v'][...].sum())"
    )
    for mode in ("r", "r+"):
        before = path.read_bytes()
        with subprocess.Popen(
            [sys.executable, "-u", "-c", code, path, mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder:
            holder.stdout.readline()
            with pytest.raises(BlockingIOError, match=r"a\.h5.*close it there"):
                slabio.save(np.ones(2), path, "v", region=0)
            if mode == "r":
                assert path.read_bytes() == before
                slabio.save(np.zeros(2), path, "v", append="t")
                holds(path, np.zeros((2, 2)))
            else:
                with pytest.raises(BlockingIOError, match=r"a\.h5.*close it there"):
                    slabio.save(np.ones(2), path, "v", append="t")
                with pytest.raises(BlockingIOError, match="open for writing"):
                    slabio.load(path)
                slabio.save(np.ones(2), path, "v", mode="w")
            assert holder.communicate(b"\n", timeout=60)[0].strip() == b"0.0"
    holds(path, np.ones(2))


def test_short_reads_and_writes(scratch, monkeypatch):
    pread, preadv, pwrite = os.pread, os.preadv, os.pwrite
    monkeypatch.setattr(kernels, "_read_compiled", lambda *_: False)  # As after a short read in C.
    monkeypatch.setattr(os, "pread", lambda file, size, at: pread(file, min(size, 37), at))
    monkeypatch.setattr(os, "preadv", lambda file, to, at: preadv(file, [to[0][:37]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:37], at))
    monkeypatch.setattr(os, "pwritev", lambda file, parts, at: os.pwrite(file, parts[0], at))
    for scene in [Scene(*scene, scratch / "-".join(scene)).build() for scene in WRITES]:
        scene.run()
        assert (scene.version(), scene.library_view()) == ("new", "new"), scene


def test_read_only_folders_and_files(scratch):
    scenes = rehearsed(scratch, WRITES)
    scratch.chmod(0o755)

    def attempt():
        if os.geteuid() == 0:
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        for scene in scenes:
            with pytest.raises(PermissionError, match=r"home/v\.") as caught:
                scene.run()
            assert ("home is read-only" in str(caught.value)) == (folder_mode == 0o555)
            assert scene.version() == "old"
            assert_untouched(scene)

    for folder_mode, file_mask in ((0o555, 0o222), (0o777, 0)):
        for scene in scenes:
            for path in scene.home.iterdir():
                path.chmod((0o555 if path.is_dir() else 0o444) | file_mask)
            scene.home.chmod(folder_mode)
        in_child(attempt)
    for path in scratch.rglob("*"):
        path.chmod(0o700)


def mount_small_disk(path, size):
    """For this process alone, and gone with it."""
    libc, private = ctypes.CDLL(None), 1 << 18 | 1 << 14
    return (
        hasattr(libc, "unshare")
        and libc.unshare(0x20000) == 0
        and libc.mount(None, b"/", None, private, None) == 0
        and libc.mount(b"small", bytes(path), b"tmpfs", 0, b"size=%d" % size) == 0
    )


@pytest.mark.sweep
def test_a_full_disk(scratch):
    """It runs full after each number of pages in turn, until the save has room."""

    def attempt():
        if not mount_small_disk(scratch, 2**21):
            return None
        refused = 0
        for kind, call in WRITES:
            scene = Scene(kind, call, scratch / "scene", scale=20).build()
            with open(scratch / "filler", "wb", buffering=0) as filler:
                with suppress(OSError):
                    while filler.write(bytes(2**16)):
                        pass
                for step in range(200):
                    try:
                        scene.run()
                        break
                    except OSError as error:
                        assert error.errno == errno.ENOSPC and "home/v." in str(error), error
                    assert_untouched(scene)
                    refused += 1
                    pages = 1 if SOAK else 2**step
                    filler.truncate(os.fstat(filler.fileno()).st_size - 4096 * pages)
            assert step and (scene.version(), scene.hidden()) == ("new", [])
            (scratch / "filler").unlink()
            subprocess.run(["rm", "-r", scratch / "scene"], check=True)
        return refused

    if (refused := in_child(attempt, seconds=3000 if SOAK else 200)) is None:
        pytest.skip("a private tmpfs cannot be mounted here")
    print(f"\n{refused} saves refused on a full disk")


def test_a_full_disk_under_mpiio(scratch, mpi):
    script = """
import errno, os, sys
from tests.faults.test_hazards import mount_small_disk
if not mount_small_disk(os.fsencode(sys.argv[1]), 2**20):
    sys.exit(print("no disk"))
from mpi4py import MPI
from slabio.parallel.mpi import MpiFile
path = sys.argv[1] + "/a"
file = MpiFile(path, os.open(path, os.O_RDWR | os.O_CREAT))
try:
    for offset in range(0, 2**22, 2**20):
        file.write(memoryview(bytes(2**20)), offset)
except OSError as error:
    print(MPI.get_vendor()[0], errno.errorcode[error.errno])
file.close()
"""
    result = mpi(0, "-c", script, scratch).stdout
    if result.startswith(("no disk", "Open MPI")):
        pytest.skip("this needs a private tmpfs, and an MPI that reports the cause")
    assert result == "MPICH ENOSPC\n"


@pytest.fixture(params=["flock", "no locks"])
def locks(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", refuse)


@each_appendable
def test_jobs_that_append_to_one_path_lose_no_step(folder, locks, suffix):
    path, steps = folder / f"a{suffix}", 40 if SOAK else 3
    slabio.save(np.full(2, -1), path, "v", append="t")

    def job(number):
        for step in range(steps):
            slabio.save(np.full(2, number * steps + step), path, "v", append="t")

    for child in [Child(job, number, seconds=600) for number in range(3)]:
        child.result()
    assert sorted(slabio.load(path).local.tolist()) == [[n, n] for n in range(-1, 3 * steps)]


@each_format
def test_jobs_that_replace_one_path_leave_readers_one_version(folder, suffix):
    path, turns = folder / f"a{suffix}", 100 if SOAK else 4
    slabio.save(field(suffix, 2, 6), path, "v")

    def job(number):
        options = {"topology": (number + 1, 1, 1)} if suffix == ".pfb" else {}
        for _ in range(turns):
            slabio.save(field(suffix, number, 4 + number), path, "v", **options)

    jobs = [Child(job, number, seconds=600) for number in range(2)]
    for _ in range(turns):
        found = slabio.load(path).local
        assert_same(found, field(suffix, found.shape[-1] - 4, found.shape[-1]))
    for child in jobs:
        child.result()


def test_only_one_of_two_exclusive_saves_wins(folder):
    np.save(folder / "source.npy", np.zeros(2))

    def overtake(done, _):
        if not done:
            slabio.save(np.ones(2), folder / "a.h5", mode="x")

    with pytest.raises(FileExistsError):
        slabio.convert(folder / "source.npy", folder / "a.h5", mode="x", progress=overtake)
    holds(folder / "a.h5", np.ones(2))


def test_threads(scratch):
    scenes = [Scene(*scene, scratch / "-".join(scene)).build() for scene in WRITES]

    def work(scene):
        scene.run()
        slabio.save(np.full(2, scenes.index(scene)), scratch / "shared.nc", "v", append="t")
        return scene.version()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, scenes)) == {"new"}
    assert sorted(slabio.load(scratch / "shared.nc").local[:, 0]) == list(range(len(scenes)))


@each_format
def test_fork_after_use(folder, monkeypatch, suffix):
    monkeypatch.setenv("SLABIO_THREADS", "2")
    path = folder / f"a{suffix}"

    def use(value):
        slabio.save(field(suffix, value, 2**14), path, "v")
        holds(path, field(suffix, value, 2**14))

    use(0)
    in_child(use, 1)
    use(2)


def test_a_forked_child_does_not_resume_its_parents_appends(folder):
    def append():
        slabio.save(np.ones(2), folder / "a.h5", "v", append="t")

    for _ in range(3):
        append()
    in_child(append)
    holds(folder / "a.h5", np.ones((4, 2)))


@pytest.mark.timeout(3600)
@each_format
def test_more_files_than_descriptors(scratch, suffix):
    count, limit = (10_000, 256) if SOAK else (50, 24)
    slabio.save(field(suffix), first := scratch / f"first{suffix}", "v")
    (many := scratch / "many").mkdir()
    for number in range(count):
        if first.is_dir():
            (many / f"{number}{suffix}").symlink_to(first)
        else:
            os.link(first, many / f"{number}{suffix}")

    def attempt():
        room = limit if SOAK else limit + max(map(int, os.listdir("/dev/fd")))
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))
        array = slabio.load(many / f"*{suffix}", stack="time")
        assert_same(array.local, np.stack([field(suffix)] * count))
        if suffix == ".pfb":
            slabio.save(array, scratch / "out.%d.pfb")
            assert len(list(scratch.glob("out.*.pfb"))) == count

    in_child(attempt, seconds=3000 if SOAK else 200)


@pytest.mark.timeout(3600)
def test_nothing_leaks(scratch, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "2")
    scenes = rehearsed(scratch, SCENES if SOAK else WRITES)

    def in_use():
        hdf5 = h5py.h5f.get_obj_count(h5py.h5f.OBJ_ALL, h5py.h5f.OBJ_FILE)
        return len(os.listdir("/dev/fd")), threading.active_count(), hdf5

    before, calls = in_use(), 0
    while calls < (10_000 if SOAK else 60):
        for scene in scenes:
            scene.run()
            with pytest.raises((KeyError, IndexError, FileNotFoundError)):
                slabio.load(scene.path, "v", select=99)
            with pytest.raises((ValueError, FileExistsError)):
                slabio.save(np.zeros((2, 2)), scene.path, "v", mode="x")
            scene.reset()
            calls += 3
    assert all(now <= then for now, then in zip(in_use(), before, strict=True))
