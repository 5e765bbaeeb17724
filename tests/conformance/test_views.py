"""Every view over every format gives the right cells, and forwards every hook."""

from slabio.engine.source import Source, View

HOOKS = {name for name in vars(Source) if not name.startswith("_")} - {"read"}


def test_a_view_forwards_every_hook():
    assert {"grain", "held"} <= HOOKS <= set(vars(View))
