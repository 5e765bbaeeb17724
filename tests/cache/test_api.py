"""The interface, in one process."""

import copy
import linecache
import os
import pickle
import shutil
import struct
import sys
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest

import slabio
from slabio.cache import Cache, handle
from slabio.cache.handle import describe
from tests.cache.support import SOAK, alone, assert_same, fill, folder_of, snapshot, xs


def test_entries_are_counted_listed_and_indexed(path):
    with Cache(path) as cache:
        assert (len(cache), list(cache), cache.lookup({"x": 0.0})) == (0, [], None)
        fill(cache, range(70))
        cache.flush()
        fill(cache, range(60, 140))
        assert len(cache) == 140
        assert [entry.index for entry in cache] == list(range(1, 141))
        assert cache.entry(np.int64(12)).outputs == {"y": 22.0}
        for index in 0, -1, 141, 2**70:
            with pytest.raises(IndexError, match="it has 140, counted from 1"):
                cache.entry(index)
    with Cache(alone(path)) as cache:
        assert xs(cache) == list(range(140))


def test_the_file_has_the_stated_layout(path):
    with Cache(path, "wing/aero") as cache:
        inputs = {"x": np.array([1.0, 2.0]), "y": 3.0}
        cache.store(inputs, {"s": "ok"}, {"s": {"x": np.eye(2)}})
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"version": 2}
        entry = file["wing/aero/1"]
        assert set(entry) == {"hash", "inputs", "outputs", "jacobian"}
        assert entry["hash"][:].tolist() == [b"13252388834746642440"]
        assert entry["inputs/y"][:].tolist() == [3.0]
        assert (entry["outputs/s"].dtype, entry["outputs/s"][:].tolist()) == ("S2", [b"ok"])
        assert list(entry["jacobian"]) == ["s!d$_$d!x"]


@pytest.mark.parametrize("flush", [False, True])
def test_a_later_store_adds_and_never_replaces(path, flush):
    with Cache(path) as cache:
        for parts in (
            {},
            {"jacobian": {"y": {"x": 1.0}}},
            {"outputs": {"y": 2.0}},
            {"outputs": {"y": -1.0, "z": "3"}, "jacobian": {"y": {"x": -1.0, "w": 4}}},
        ):
            assert cache.store({"x": 1.0}, **parts) == 1
            if flush:
                cache.flush()
    for name in path, alone(path):
        (entry,) = Cache(name)
        assert (entry.outputs, entry.jacobian) == ({"y": 2.0, "z": "3"}, {"y": {"x": 1.0, "w": 4}})


def test_clear_takes_one_node_only(path):
    caches = {node: Cache(path, node) for node in ("wing", "wing/aero", "tail/é")}
    for cache in caches.values():
        fill(cache, [1, 2])
        cache.flush()
    for cache in caches.values():
        fill(cache, [3])
    other = Cache(path, "/wing/", tolerance=0.1)
    assert {"x": 1.01} in other
    caches["wing"].clear()
    assert len(other) == 0
    assert {"x": 1.01} not in other
    assert other.store({"x": 9.0}) == 1
    caches["tail/é"].clear()
    caches["tail/é"].clear()
    other.close()
    assert describe(alone(path)) == {"wing": 1, "wing/aero": 3}


def test_storing_while_iterating_ends_and_clearing_is_noticed(path):
    with Cache(path) as cache:
        fill(cache, range(100))
        for entry in cache:
            cache.store({"x": entry.inputs["x"] + 100})
        assert len(cache) == 200
        with pytest.raises(RuntimeError, match="cleared"):
            for _ in cache:
                cache.clear()


def test_update_merges(path):
    with Cache(path, "a") as a, Cache(path, "b") as b:
        fill(a, [1, 2])
        fill(b, [2, 3])
        b.store({"x": 2.0}, jacobian={"y": {"x": 2.0}})
        a.update(b)
        a.update(a)
        assert xs(a) == [1, 2, 3]
        assert a.entry(2).jacobian == {"y": {"x": 2.0}}
        with pytest.raises(TypeError, match="takes a Cache"):
            a.update({"x": 1})


def test_memoize_binds_arguments_by_name(path):
    calls = []
    cache = Cache(path)

    @cache.memoize
    def aero(x, /, mach=0.8, **options):
        """Lift."""
        calls.append(mach)
        x *= mach
        return {"lift": x, "options": len(options)}

    assert aero(np.ones(1)) == aero(np.ones(1), 0.8) == aero(np.ones(1), mach=0.8)
    assert aero(np.ones(1), 0.5, flap="up") == {"lift": [0.5], "options": 1}
    assert {"x": np.ones(1), "mach": 0.5, "flap": "up"} in cache
    cache.store({"x": np.ones(1), "mach": 0.1}, jacobian={"lift": {"x": 0.1}})
    assert aero(np.ones(1), 0.1) == aero(np.ones(1), 0.1) == {"lift": [0.1], "options": 0}
    assert (calls, len(cache), aero.__doc__) == ([0.8, 0.5, 0.1], 3, "Lift.")
    with pytest.raises(TypeError, match="two inputs named 'x'"):
        aero(1.0, x=2.0)


def test_memoize_may_recurse_and_stores_no_failure(path):
    cache = Cache(path)

    @cache.memoize
    def fibonacci(n):
        return {"f": n if n < 2 else fibonacci(n - 1)["f"] + fibonacci(n - 2)["f"]}

    assert fibonacci(60) == {"f": 1548008755920}
    with pytest.raises(ZeroDivisionError):
        Cache(path, "a").memoize(lambda x: {"y": 1 / x})(0)
    with pytest.raises(TypeError, match="must return a dict"):
        Cache(path, "b").memoize(lambda x: x)(0)
    with pytest.raises(TypeError, match=r"takes \*args"):
        cache.memoize(lambda *args: {})
    assert [len(Cache(path, node)) for node in ("node", "a", "b")] == [61, 0, 0]


def lift(x):
    return {"y": 2 * x}


def drag(x):
    return {"y": 100 * x}


def scaled(factor, x):
    return {"y": factor * x}


def closure(factor):
    return lambda x: {"y": factor * x}


class Wing:
    def __call__(self, x):
        return {"y": id(self)}


@pytest.mark.parametrize("where", ["object", "journal", "file", "read-only"])
@pytest.mark.parametrize(
    "pair",
    [
        (lift, drag),
        (lambda x: {"y": 2 * x}, lambda x: {"y": 3 * x}),
        (partial(scaled, 2), partial(scaled, 3)),
        (lift, Wing()),
    ],
)
def test_a_node_keeps_to_one_function(path, pair, where):
    cache = Cache(path)
    assert cache.memoize(pair[0])(1.0) == {"y": 2.0}
    if where in ("file", "read-only"):
        cache.close()
        path = alone(path)
    if where != "object":
        cache = Cache(path, readonly=where == "read-only")
    with pytest.raises(ValueError, match="is another function; give it a node of its own"):
        cache.memoize(pair[1])
    assert cache.memoize(pair[0])(1.0) == {"y": 2.0} and len(cache) == 1


@pytest.mark.parametrize("make", [closure, lambda _: Wing(), lambda _: Wing().__call__])
def test_closures_and_instances_are_functions_of_their_own(path, make):
    cache, first = Cache(path), make(2)
    assert cache.memoize(first)(1.0) == cache.memoize(first)(1.0)
    with pytest.raises(ValueError, match=r"another (instance or closure|function)"):
        cache.memoize(make(3))


def model_in(file, body):
    """Define ``model`` as the script `file` would."""
    file.write_text(f"def model(x):\n    {body}\n")
    linecache.clearcache()
    exec(compile(file.read_text(), file, "exec"), names := {"__name__": file.stem})
    return names["model"]


@pytest.mark.parametrize("is_flushed", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2 * x", "3 * x"),
        ("2 * x", "2 + x"),
        ("max(x, 2)", "min(x, 2)"),
        ("dict(a=2).get('a', 0)", "dict(b=2).get('a', 0)"),
        ("(1, 2)[x]", "(1, 3)[x]"),
        ("sum(2 * n for n in [x])", "sum(3 * n for n in [x])"),
        ("2 * (x in {1, 5})", "2 * (x in {4, 5})"),
    ],
)
def test_results_from_before_an_edit_are_not_served(path, tmp_path, before, after, is_flushed):
    cache, file = Cache(path), tmp_path / "a.py"
    assert cache.memoize(model_in(file, f"return dict(y={before})"))(1) == {"y": 2}
    if is_flushed:
        cache.close()
        path = alone(path)
    edited = model_in(file, f"return dict(y={after})")
    for cache in Cache(path, readonly=True), Cache(path):
        with pytest.raises(ValueError, match=r"before its code changed.*clear.*version=1"):
            cache.memoize(edited)
    assert Cache(path, readonly=True).memoize(edited, version=1)(1) == {"y": 2}
    with Cache(path) as cache:
        assert cache.memoize(version=1)(edited)(1) == {"y": 2}
    cache = Cache(alone(path))
    assert cache.memoize(model_in(file, "raise Exception"), version=1)(1) == {"y": 2}
    for version in None, 2:
        with pytest.raises(ValueError, match="another version="):
            cache.memoize(edited, version=version)
    cache.clear()
    assert cache.memoize(edited, version=2)(1) == edited(1)


@pytest.mark.parametrize("python", [sys.implementation.cache_tag, "another"])
def test_comments_moves_and_another_python_are_no_edits(path, tmp_path, monkeypatch, python):
    cache, a, b = Cache(path), tmp_path / "a.py", tmp_path / "b.py"
    cache.memoize(model_in(a, "return {'y': 2 * x}"))
    cache.store({"x": 1}, {"y": "stored"})
    monkeypatch.setattr(sys.implementation, "cache_tag", python)
    for file in a, b:
        same = model_in(file, '"""Twice."""\n    # Why.\n    return {"y": (2*x)}')
        assert cache.memoize(same)(1) == {"y": "stored"}
    with pytest.raises(ValueError, match="before its code changed"):
        cache.memoize(model_in(a, "return {'y': 3 * x}"))
    with pytest.raises(ValueError, match="b:model is another"):
        cache.memoize(model_in(b, "return {'y': 3 * x}"))


@pytest.mark.parametrize("factors", [(2, 3), (np.zeros(2000), np.eye(1, 2000, 999)[0])])
def test_a_captured_value_counts_as_code_but_a_counter_does_not(path, factors):
    def study(factor, calls):
        def model(x):
            nonlocal calls
            calls += 1
            return {"y": np.sum(factor * x), "calls": calls}

        return Cache(path).memoize(model)(1)["calls"]

    assert study(factors[0], 0) == study(factors[0], 7) == 1
    with pytest.raises(ValueError, match="a value that it captures"):
        study(factors[1], 0)


def test_a_captured_list_counts_as_code_unless_the_function_changes_it(path):
    seen, last, calls = [], [0], [0]

    def study(coefficients):
        def model(x):
            seen.append(x)
            [last.insert(0, x) for _ in range(2)]
            calls[0] += 1
            return {"y": coefficients[0] * x + coefficients[1]}

        return Cache(path).memoize(model)(2)["y"]

    assert study([1, 2]) == study([1, 2]) == 4
    assert seen == [2]
    with pytest.raises(ValueError, match="a value that it captures"):
        study([3, 4])


@pytest.mark.parametrize("group", [list, tuple])
def test_captured_arrays_on_disk_are_not_read_to_identify_a_function(path, tmp_path, group):
    class Lazy:
        def __array__(self, *args, **kwargs):
            pytest.fail("it was read")

    lazy, mapped = group([Lazy()]), np.memmap(tmp_path / "map", "f8", "w+", shape=2)

    def model(x):
        return {"y": len(lazy) + mapped[x]}

    assert Cache(path).memoize(model)(0) == {"y": 1}
    mapped[1] = 5
    assert Cache(path).memoize(model)(1) == {"y": 6}


def test_an_empty_node_takes_an_edit_but_then_no_result_of_the_old_code(path, tmp_path):
    cache, file = Cache(path), tmp_path / "a.py"
    old = model_in(file, "return {'y': meanwhile()}")
    running = cache.memoize(old)
    new = model_in(file, "return {'y': 3 * x}")
    old.__globals__["meanwhile"] = lambda: Cache(path).memoize(new)(2)["y"]
    with pytest.raises(ValueError, match="code changed"):
        running(1)
    assert [entry.outputs for entry in cache] == [{"y": 6}]


def test_a_function_that_was_stored_without_marks_gains_them(path, tmp_path):
    with Cache(path) as cache:
        cache.store({"x": 1}, {"y": 2})
    with h5py.File(path, "r+") as file:
        file["node"].attrs["slabio.function"] = np.bytes_(b"a:model 0123456789abcdef")
    assert Cache(path).memoize(model_in(tmp_path / "a.py", "return {}"))(1) == {"y": 2}
    with pytest.raises(ValueError, match="code changed"):
        Cache(alone(path)).memoize(model_in(tmp_path / "a.py", "return {'y': 3}"))


def test_clear_frees_a_node_and_update_carries_its_function(path):
    cache, other = Cache(path), Cache(path, "other")
    old = cache.memoize(lift)
    old(1.0)
    cache.flush()
    other.memoize(drag)
    with pytest.raises(ValueError, match="another function"):
        other.update(cache)
    other.update(list(cache))
    cache.clear()
    assert cache.memoize(drag)(1.0) == {"y": 100.0} and len(other) == 1
    with pytest.raises(ValueError, match="another function"):
        old(1.0)


def test_side_files_follow_the_mode_of_the_file(path):
    fill(Cache(path), [1])
    for mode, folder in (0o600, 0o700), (0o440, 0o750), (0o664, 0o775):
        path.chmod(mode)
        assert Cache(path).lookup({"x": 1.0})
        modes = {item.stat().st_mode & 0o777 for item in folder_of(path).iterdir()}
        assert (modes, folder_of(path).stat().st_mode & 0o777) == ({mode | 0o200}, folder)
    fill(Cache(path), [2])


def test_side_files_follow_the_acl_of_the_file(path):
    def acl(user, group):
        entries = [(1, user, -1), (2, user, 12345), (4, group, -1), (16, user, -1), (32, 0, -1)]
        return struct.pack("<I" + "HHi" * 5, 2, *sum(entries, ()))

    name = "system.posix_acl_access"
    fill(Cache(path), [1])
    try:
        os.setxattr(path, name, acl(6, 0))
    except (OSError, AttributeError):
        pytest.skip("the file system has no ACLs")
    Cache(path)
    assert {os.getxattr(item, name) for item in folder_of(path).iterdir()} == {acl(6, 0)}
    assert os.getxattr(folder_of(path), name) == acl(7, 0)
    os.removexattr(path, name)
    Cache(path)
    assert name not in os.listxattr(folder_of(path) / "cache.sqlite")


def test_nothing_is_stored_in_a_journal_that_cannot_be_made_private(path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    Cache(path).close()
    (folder_of(path) / "cache.sqlite").chmod(0o644)
    path.chmod(0o600)
    monkeypatch.setattr(os, "chmod", refuse)
    with pytest.raises(PermissionError, match="open to users who cannot read the file"):
        Cache(path)


def test_a_pickle_is_another_handle_on_the_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with Cache(path.name, "a/b", 0.5) as cache:
        monkeypatch.chdir("/")
        for number, twin in enumerate([pickle.loads(pickle.dumps(cache)), copy.deepcopy(cache)]):
            assert (twin.path, twin.node, twin.tolerance) == (str(path), "a/b", 0.5)
            fill(twin, [number])
            twin.close()
        assert xs(cache) == [0, 1]


def test_a_closed_cache_says_so(path):
    with Cache(path) as cache:
        pass
    cache.close()
    for call in cache.flush, cache.clear, cache.__len__, lambda: cache.store({"x": 1}):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tolerance": -1}, ValueError),
        ({"tolerance": float("nan")}, ValueError),
        ({"tolerance": "0.1"}, TypeError),
        ({"node": "/"}, ValueError),
        ({"node": "a\0b"}, ValueError),
        ({"node": 1}, TypeError),
        ({"readonly": True}, FileNotFoundError),
    ],
)
def test_bad_arguments_create_nothing(path, options, error):
    with pytest.raises(error):
        Cache(path, **options)
    assert not os.listdir(path.parent)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/c\.h5"):
        Cache(tmp_path / "nowhere" / "c.h5")
    with pytest.raises(IsADirectoryError):
        Cache(tmp_path)


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("nodes", [("run", "run/2"), ("run/2", "run"), ("run", "run/1/inputs")])
def test_a_node_cannot_lie_among_the_entries_of_another(path, nodes, flush):
    first = Cache(path, nodes[0])
    fill(first, [1])
    if flush:
        first.close()
        path = alone(path)
    with pytest.raises(ValueError, match="cannot both be nodes"):
        fill(Cache(path, nodes[1]), [2])
    with Cache(path, nodes[0]) as cache:
        assert xs(cache) == [1]


def test_links_and_odd_paths_lead_to_one_cache(tmp_path):
    path = tmp_path / "é [1] 100%?#.h5"
    (tmp_path / "link.h5").symlink_to(path)
    first, second = Cache(tmp_path / "link.h5"), Cache(path, durable=True)
    fill(first, [1])
    fill(second, [1, 2])
    assert xs(first) == [1, 2]
    first.close()
    assert (tmp_path / "link.h5").is_symlink()


@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o660, 0o770)])
def test_the_journal_is_as_private_or_shared_as_the_file(path, mode, folder_mode):
    Cache(path).close()
    copy = alone(path)
    copy.chmod(mode)
    with Cache(copy) as cache:
        fill(cache, [1])
    assert folder_of(copy).stat().st_mode & 0o777 == folder_mode
    assert {item.stat().st_mode & 0o777 for item in [copy, *folder_of(copy).iterdir()]} == {mode}


def test_a_deleted_file_starts_afresh(path):
    fill(Cache(path), [1])
    path.unlink()
    with pytest.warns(RuntimeWarning, match="dropped"), Cache(path) as cache:
        assert len(cache) == 0


def test_the_hidden_folder_may_go_after_a_flush(path):
    with Cache(path) as cache:
        fill(cache, [1])
        cache.flush()
        shutil.rmtree(folder_of(path))
        fill(Cache(path), [2])
        fill(cache, [1, 2, 3])
        assert xs(cache) == [1, 2, 3]


@pytest.mark.parametrize("journal", [False, True])
@pytest.mark.parametrize("how", ["asked", "file", "folder"])
def test_a_read_only_cache_is_looked_up_and_left_alone(path, how, journal):
    with Cache(path) as cache:
        fill(cache, [1, 2])
    if journal:
        fill(Cache(path), [3])
    else:
        shutil.rmtree(folder_of(path))
    locked = {"asked": [], "file": [path], "folder": [path.parent, *path.parent.glob(".*")]}[how]
    for item in locked:
        item.chmod(0o555)
    before = snapshot(path.parent)
    with Cache(path, tolerance=0.01, readonly=how == "asked") as cache:
        assert xs(cache) == [1, 2, 3][: 2 + journal]
        assert cache.lookup({"x": 2.001}).outputs == {"y": 4.0}
        assert cache.memoize(lambda x: {"y": -x})(7.0) == {"y": -7.0}
        for call in cache.clear, lambda: cache.store({"x": 1}):
            with pytest.raises(PermissionError, match="read-only"):
                call()
    assert snapshot(path.parent) == before
    for item in locked:
        item.chmod(0o755)


def test_a_read_only_cache_follows_a_writer(path):
    with Cache(path) as writer:
        reader = Cache(path, tolerance=0.01, readonly=True)
        for number in range(1, 5):
            fill(writer, [number])
            if number % 2:
                writer.flush()
            assert reader.lookup({"x": number + 0.001}).index == len(reader) == number


def test_outputs_are_not_held_in_memory_nor_kept_twice(path):
    field = np.ones(1 << 17)
    tracemalloc.start()
    try:
        with Cache(path) as cache:
            for number in range(40):
                cache.store({"x": number}, {"field": field})
            assert sum(entry.outputs["field"][0] for entry in cache) == 40
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * field.nbytes
    assert sum(item.stat().st_size for item in folder_of(path).iterdir()) < field.nbytes


def test_a_large_journal_is_flushed_unasked(path, monkeypatch):
    monkeypatch.setattr(handle, "_UNFLUSHED_BYTES", 40)
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0")
    cache = Cache(path)
    with h5py.File(path):
        fill(cache, range(3))
    fill(cache, range(3, 7))
    assert (len(cache), describe(alone(path))) == (7, {"node": 6})


def bytes_moved():
    with open("/proc/self/io") as file:
        counters = dict(line.split(": ") for line in file)
    return int(counters["rchar"]) + int(counters["wchar"])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
@pytest.mark.sweep
def test_the_io_of_an_entry_does_not_grow_with_the_cache(path):
    costs, count = [], 0
    for size in 300, 50_000 if SOAK else 2400:
        with Cache(path, tolerance=1e-9) as cache:
            fill(cache, range(count, size))
            assert {"x": -1.0} not in cache
        before, count = bytes_moved(), size + 10
        for number in range(size, count):
            with Cache(path, tolerance=1e-9) as cache:
                assert {"x": float(number)} not in cache
                fill(cache, [number])
        costs.append(bytes_moved() - before)
    # The B-trees gain a level or two.
    assert costs[1] < 2 * costs[0]


def test_no_descriptor_stays_open(path):
    before = len(os.listdir("/dev/fd"))
    for number in range(10):
        with Cache(path) as cache:
            fill(cache, [number])
        assert len(Cache(path, readonly=True)) == number + 1
    assert len(os.listdir("/dev/fd")) <= before


def test_describe_counts_every_node_and_changes_nothing(path):
    Cache(path).close()
    assert describe(path) == {}
    with Cache(path, "wing/aero") as cache:
        fill(cache, [1, 2])
    fill(Cache(path, "wing/aero"), [2, 3])
    fill(Cache(path, "tail"), [1])
    copied = alone(path)
    before = snapshot(path.parent)
    assert describe(path) == {"tail": 1, "wing/aero": 3}
    assert describe(copied) == {"wing/aero": 2}
    assert snapshot(path.parent) == before


@pytest.mark.parametrize("version", [None, 2, "2", [2, 0]])
def test_describe_knows_other_files(path, version):
    with h5py.File(path, "w") as file:
        file["steps/1/pressure"] = [1.0]
        file["steps/loop"] = file["steps"]
        file["dangling"] = h5py.SoftLink("/nowhere")
        if version:
            file.attrs["version"] = version
    assert describe(path) is None
    path.write_text("a,b\n")
    assert describe(path) is None


def test_large_entries_wait_in_a_file_beside_the_journal(path):
    field, overflow = np.arange(9000.0), folder_of(path) / "cache.sqlite-overflow"
    Cache(path).close()
    path.chmod(0o600)
    cache, reader = Cache(path, durable=True), Cache(path, readonly=True)
    for number in range(3):
        cache.store({"x": number}, {"y": field + number})
        cache.store({"x": number}, {"z": -field})
        with overflow.open("ab") as file:
            file.write(b"half of a killed store")
        assert_same(reader.lookup({"x": number}).outputs, {"y": field + number, "z": -field})
        os.utime(path)
        assert len(reader) == len(cache) == number + 1
    assert overflow.stat().st_mode & 0o777 == 0o600
    cache.flush()
    assert not overflow.exists()
    for found in reader, cache, Cache(alone(path)):
        assert_same(found.load("outputs/y").local, field + np.arange(3)[:, None])
    cache.store({"x": 9}, {"y": field})
    for damage in lambda: os.truncate(overflow, 100), overflow.unlink:
        damage()
        with pytest.raises(slabio.FormatError, match=r"journal .* is damaged"):
            cache.lookup({"x": 9})


def test_constant_inputs_are_stored_once_and_come_back_in_their_own_form(path):
    mesh = np.arange(10_000.0)
    forms = [1.5, 1.5, np.array([1.5]), [1.5], [1.5], 2.5, 1.5]
    with Cache(path) as cache:
        for n, form in enumerate(forms):
            cache.store({"n": n, "mesh": mesh, "é/": form}, {"y": 0.0})
    assert path.stat().st_size < 2 * mesh.nbytes
    with h5py.File(path, "r+") as file:
        del file["node/1"]
        assert file["node/2/outputs/y"] != file["node/3/outputs/y"]
    for entry, form in zip(Cache(alone(path)), forms[1:], strict=True):
        assert repr(entry.inputs["é/"]) == repr(form) and (entry.inputs["mesh"] == mesh).all()
