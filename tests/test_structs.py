"""slabio's ``dataclass`` behaves as the standard one does."""

import dataclasses

import pytest

from slabio import structs


def behaviour(module, options):
    decorator = module.dataclass

    @decorator(**options)
    class Pair:
        a: int
        b: tuple = ()
        secret: str = dataclasses.field(default="", repr=False, compare=False)
        notes: list = dataclasses.field(default_factory=list, hash=False)

    @decorator(**options)
    class Other(Pair):
        pass

    one = Pair(1, (2,), "x")
    others = [one, Pair(1, (2,), "y"), module.replace(one, a=2), Other(1, (2,)), (1, (2,))]
    hashes = Pair.__hash__ and [other in {one} for other in others]
    return repr(one), [one == other for other in others], hashes


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("eq", [True, False])
def test_instances_print_compare_and_hash_alike(frozen, eq):
    options = {"frozen": frozen, "eq": eq}
    assert behaviour(structs, options) == behaviour(dataclasses, options)
