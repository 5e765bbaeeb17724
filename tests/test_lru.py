import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

from slabio.lru import LRU


def test_the_entry_that_was_used_longest_ago_goes_first():
    evicted = []
    cache = LRU(2, on_evict=evicted.append)
    cache.update([("a", 1), ("b", 2)])
    assert cache.get("a") == 1
    cache.put("c", 3)
    assert (evicted, cache.get("b"), "a" in cache, len(cache)) == ([2], None, True, 2)


def test_bytes_are_counted_through_every_change():
    evicted = []
    cache = LRU(nbytes=10, size_of=len, on_evict=evicted.append)
    cache.update([(0, "aaaa"), (1, "bbb"), (0, "cc")])
    assert (cache.nbytes, evicted) == (5, ["aaaa"])
    assert (cache.pop(1), cache.pop(1), cache.nbytes, evicted) == ("bbb", None, 2, ["aaaa"])
    cache.make_room(nbytes=9)
    assert (cache.nbytes, evicted) == (0, ["aaaa", "cc"])
    cache.put(2, "x" * 11)
    assert (len(cache), cache.nbytes) == (0, 0)


def test_clearing_some_or_all():
    evicted = []
    cache = LRU(on_evict=evicted.append)
    cache.update((n, n) for n in range(4))
    cache.clear(lambda key: key % 2)
    assert evicted == [1, 3]
    cache.clear()
    assert (evicted, len(cache)) == ([1, 3, 0, 2], 0)


def test_a_value_is_made_once():
    cache, values = LRU(1), iter("ab")
    assert [cache.get_or_make(0, values.__next__) for _ in range(2)] == ["a", "a"]


def test_copies_have_the_limits_and_no_entries():
    cache = LRU(3, nbytes=2**20, size_of=len)
    cache.put("big", bytes(10**5))
    assert len(pickle.dumps(cache)) < 400
    for other in pickle.loads(pickle.dumps(cache)), copy.copy(cache):
        assert (len(other), other.nbytes, other.max_count, other.max_bytes) == (0, 0, 3, 2**20)
    assert cache.nbytes == 10**5


def test_threads_keep_the_count_right():
    cache = LRU(nbytes=100, size_of=len)

    def work(seed):
        rng = random.Random(seed)
        for n in range(2000):
            cache.put(rng.randrange(30), bytes(rng.randrange(20)))
            cache.get(rng.randrange(30))
            if n % 100 == 0:
                cache.clear(lambda key: key < 5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert cache.nbytes == sum(map(len, cache.entries.values())) <= 100
