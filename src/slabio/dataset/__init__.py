"""Reading the variables of a catalog: whole, by index, or block by block."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("Dataset", "Variable"):
        raise AttributeError(name)
    from slabio.dataset import dataset

    return getattr(dataset, name)
